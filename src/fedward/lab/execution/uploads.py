"""Uploads an experiment's dataset, files and plug-in source to cluster workers, which share no disk with the caller."""

import io
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedward.core.errors import FedwardError
from fedward.core.options import Options
from fedward.core.plugin_code import find_code_files
from fedward.data import DATASETS
from fedward.data.load import load_dataset
from fedward.data.locate import list_sibling_files
from fedward.data.sources import list_files
from fedward.defences.base import Defence
from fedward.defences.indicator import Indicator
from fedward.lab.config.plugins import find_plugin_sources
from fedward.lab.config.settings import Experiment
from fedward.lab.execution.identity import compute_fingerprint, find_named_files, get_data_digest, get_sections
from fedward.lab.execution.pickling import serialize
from fedward.lab.simulation.context import get_context
from fedward.lab.triggers.natural import NaturalTrigger

MAX_ARCHIVE_BYTES = 2**31 - 2**20  # the size limit of a Dask message

Relocations = dict[tuple[str, Any], Any]  # (a defence's setting, its value) -> its value on the other machine
_Members = Iterable[tuple[str, bytes]]  # (path in the archive, content)


class InputUploader:
    """Passes each input to `upload` once, as a zip archive, when a task first needs it."""

    def __init__(self, upload: Callable[[bytes], None]) -> None:
        self.modules: set[str] = set()
        self.relocations: Relocations = {}
        self._upload = upload
        self._uploaded: set[str] = set()
        self._experiments: dict[str, Experiment] = {}

    def rewrite(self, options: Options) -> Options:
        """Return `options` with the paths of the workers' copies."""
        if not isinstance(options, Experiment):
            return relocate_defence(self.relocations, options)
        if (key := options.model_dump_json()) not in self._experiments:
            self._upload_plugins(options)
            self._experiments[key] = options.with_overrides(self._upload_dataset(options) | self._upload_files(options))
        return self._experiments[key]

    def _upload_dataset(self, experiment: Experiment) -> dict[str, Any]:
        context = get_context(experiment)
        path = f"inputs-{compute_fingerprint([get_data_digest(context.dataset), context.dataset.classes])}/dataset"
        self._upload_once(path, "the dataset", ((path, serialize(dataset)) for dataset in [context.dataset]))
        applied = dict.fromkeys(("data.classes", "data.label", "data.columns", "data.decimal"))
        loader = "fedward.lab.execution.remote:read_dataset"
        return {**applied, "data.name": loader, "data.path": path, "device": str(context.device)}

    def _upload_files(self, experiment: Experiment) -> dict[str, str]:
        files, changes = find_named_files(experiment), {}
        for section, options in get_sections(experiment).items():
            for field, value in options:
                directory = f"inputs-{compute_fingerprint(repr(value))}"
                if _is_dataset_name(options, field, value):
                    copy, members = f"{directory}/images.npz", _iterate_images(str(value), directory)
                elif (path := files.get(f"{section}.{field}")) is not None:
                    path = path if path.is_file() else path.resolve()
                    copy, members = f"{directory}/{path.name}", _iterate_files(path, directory)
                else:
                    continue
                self._upload_once(copy, str(value), members)
                is_shared = isinstance(options, Defence) and field in experiment.defence.options
                changes[f"{'defence' if is_shared else section}.{field}"] = copy
                self.relocations[field, value] = type(value)(copy)
        return changes

    def _upload_plugins(self, experiment: Experiment) -> None:
        """Upload source files: pickling by value would break imports inside functions, and cached functions."""
        for plugin in find_plugin_sources(experiment):
            if (module := plugin.partition(":")[0]) == "__main__":
                raise FedwardError(f"a cluster's workers cannot import {plugin!r}; move it to a module of its own")
            files = find_code_files(module)
            # Part of an installed package would shadow the worker's complete one.
            if not module.startswith("fedward.") and not {"site-packages", "dist-packages"} & set(files[module].parts):
                members = (
                    ("/".join(file.parts[-1 - name.count(".") - (file.stem == "__init__") :]), file.read_bytes())
                    for name, file in files.items()
                )
                self._upload_once(module, plugin, members)
                self.modules.update(files)

    def _upload_once(self, key: str, description: str, members: _Members) -> None:
        if key in self._uploaded:
            return
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
            for name, content in members:
                if stream.tell() + len(content) > MAX_ARCHIVE_BYTES:
                    raise FedwardError(f"{description} is over the limit of 2 GiB for an upload to a cluster's workers")
                archive.writestr(name, content)
        self._upload(stream.getvalue())
        self._uploaded.add(key)


def relocate_defence(relocations: Relocations, options: Options) -> Options:
    """Rewrite the paths of a defence, which is pickled with its guard or scorer in both directions."""
    fields = options if isinstance(options, Defence) else ()
    changes = {key: relocations[key, v] for key, v in fields if isinstance(v, str | Path) and (key, v) in relocations}
    return options.model_copy(update=changes) if changes else options


def _is_dataset_name(options: Options, field: str, value: Any) -> bool:
    owner = {"ood": Indicator, "path": NaturalTrigger}.get(field, ())
    if not isinstance(options, owner) or not isinstance(value, str | Path):
        return False
    return (value in DATASETS.entries and value != "images") or not Path(value).expanduser().exists()


def _iterate_files(path: Path, directory: str) -> Iterator[tuple[str, bytes]]:
    for root in list_sibling_files(path):
        for file in list_files([root]):
            with file.open() as stream:
                yield "/".join([directory, *[path.name] * root.is_dir(), *file.parts]), stream.read()


def _iterate_images(name: str, directory: str) -> Iterator[tuple[str, bytes]]:
    dataset, stream = load_dataset(name), io.BytesIO()
    train, test = (split.x.permute(0, 2, 3, 1).numpy() for split in (dataset.train, dataset.test))
    np.savez(stream, x_train=train, x_test=test)
    yield f"{directory}/images.npz", stream.getvalue()
