"""Reads one round's reference and updates, one file at a time."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.core.records import State
from fedward.core.state_dicts import upcast
from fedward.guard.states import digest
from fedward.inference.runner import ModelRunner
from fedward.scan.buffers import find_changed_buffers, list_foldable_statistics
from fedward.scan.files import read_entries
from fedward.scan.matching import convert_state, find_models, is_scanned, match_state

# The projection of an update onto the reference, relative to the reference. It is about 1 after training, and about 0
# for a difference or an unrelated model.
_MIN_PROJECTION = 0.25


@dataclass
class RoundFiles:
    """One round's files, and a summary of their content that is small enough to keep for every round."""

    model: nn.Module
    reference_path: Path
    paths: Mapping[str, Path]  # by client
    required: Collection[str] | None
    has_deltas: bool
    errors: dict[str, str] = field(default_factory=dict)  # by client, for unusable updates
    digests: dict[str, dict[str, str]] = field(default_factory=dict)  # by client, then by each model's key prefix
    notes: dict[str, str] = field(default_factory=dict)  # by client
    trained_digests: set[str] = field(default_factory=set)  # of main models that differ from the reference
    trained_buffers: set[str] = field(default_factory=set)  # floating-point buffers that most updates change
    median_statistics: dict[str, Tensor] = field(default_factory=dict)  # empty if no update has its own

    def summarise_updates(self) -> None:
        """Read each update once, and fill in the summary fields."""
        reference, parameter_keys = self.read_reference(), [key for key, _ in self.model.named_parameters()]
        changed_buffers: dict[str, set[str]] = {}
        statistics: dict[str, dict[str, Tensor]] = defaultdict(dict)
        has_own_statistics = False
        for client, path in self.paths.items():
            try:
                models, self.notes[client] = self.read_update(path, reference)
            except FedwardError as error:
                self.errors[client] = str(error)
                continue
            self.digests[client] = {prefix: str(digest(state)) for prefix, state in models.items()}
            main_state, main_digest = next(iter(models.values())), self.get_main_digest(client)
            if any(not main_state[key].equal(reference[key]) for key in parameter_keys):
                self.trained_digests.add(main_digest)
            changed_buffers[client] = set().union(
                *(find_changed_buffers(self.model, s, reference) for s in models.values())
            )
            for key in list_foldable_statistics(self.model):
                tensors = [state[key] for state in models.values() if key in state]
                has_own_statistics |= any(key not in reference or not t.equal(reference[key]) for t in tensors)
                if tensors and tensors[0].isfinite().all():
                    statistics[key][main_digest] = tensors[0].clone()
        if has_own_statistics:
            self.median_statistics = {k: torch.stack(list(v.values())).median(0).values for k, v in statistics.items()}
        self._check_buffers(changed_buffers, reference)

    def read_reference(self) -> dict[str, Tensor]:
        """Return the model's state with the reference's tensors in it."""
        model, path = self.model, self.reference_path
        saved, parameters = match_state(model, read_entries(path), path), dict(model.named_parameters())
        if missing := [key for key in (parameters if self.required is None else self.required) if key not in saved]:
            raise FedwardError(
                f"the reference {path} lacks {len(missing)} of the model's tensors, such as {missing[0]!r}; "
                "pass the whole model, or have the model load the weights that were not trained"
            )
        if invalid := [key for key in parameters if key in saved and not saved[key].isfinite().all()]:
            raise FedwardError(f"the reference {path} has NaN or infinity in {invalid[0]!r}")
        own = {key: value for key, value in model.state_dict().items() if is_scanned(key, value)}
        # Statistics at their initial values are omitted, so that the guard estimates them on the probes.
        statistic_keys = ModelRunner(model).statistics
        if not any(own[key].any() for key in statistic_keys if key in own and key.endswith("mean")):
            own = {key: value for key, value in own.items() if key not in statistic_keys}
        return own | saved

    def read_update(self, path: Path, reference: State) -> tuple[dict[str, State], str]:
        """Return the whole state of each model in a checkpoint by key prefix, and a note if the main one is partial.

        The main model is completed from the reference, and any other, such as an EMA copy, from the main one.
        """
        models: dict[str, State] = {}
        note, base = "", reference
        for prefix, entries in find_models(self.model, read_entries(path), path).items():
            saved = convert_state(self.model, entries, path)
            foldable = () if self.has_deltas else list_foldable_statistics(self.model)
            if absent := saved.keys() - {*reference, *foldable}:
                raise FedwardError(f"{path} has {min(absent)!r}, which the reference lacks; add it to the reference")
            if self.has_deltas:
                saved = {key: reference[key] + delta for key, delta in saved.items()}
            keys = [key for key, _ in self.model.named_parameters() if key in saved]
            if not keys and not models:
                raise FedwardError(f"{path} holds none of the model's parameters")
            self._check_origin(saved, reference, keys, f"{prefix!r} in {path}" if models else str(path))
            if not models and len(saved) < len(reference):
                note = f"; the file holds {len(saved)} of {len(reference)} tensors"
            models[prefix] = {**base, **saved}
            base = next(iter(models.values()))
        return models, note

    def get_main_digest(self, client: str) -> str:
        return next(iter(self.digests[client].values()))

    def _check_origin(self, state: State, reference: State, keys: Iterable[str], source: str) -> None:
        pairs = [(upcast(state[key]), upcast(reference[key])) for key in keys if reference[key].ndim > 1]
        product = sum((new * old).sum() for new, old in pairs)
        squared_norm = sum(old.square().sum() for _, old in pairs)
        if product < _MIN_PROJECTION * squared_norm:
            raise FedwardError(
                f"{source} has next to nothing in common with the reference; an update must be a model that was "
                "trained from it, not a difference, unless reply_format= is 'delta'"
            )
        if self.has_deltas and product > (2 - _MIN_PROJECTION) * squared_norm > 0:
            raise FedwardError(f"{source} resembles a whole model, but reply_format= is 'delta'")

    def _check_buffers(self, changed_buffers: Mapping[str, set[str]], reference: State) -> None:
        """Mark an update unusable if it changes a buffer that training does not change, or that cannot be inspected."""
        distinct = {self.get_main_digest(client): keys for client, keys in changed_buffers.items()}
        counts = Counter(key for keys in distinct.values() for key in keys)
        common = {key for key, count in counts.items() if 2 * count > len(distinct)}
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        self.trained_buffers = {key for key in common if key in buffers and reference[key].is_floating_point()}
        counters = {key for key in common if reference[key].numel() == 1}
        for client, keys in changed_buffers.items():
            if unchecked := keys - self.trained_buffers - counters:
                cause = "cannot be inspected" if min(unchecked) in common else "most updates leave unchanged"
                self.errors[client] = f"{self.paths[client]} changes the buffer {min(unchecked)!r}, which {cause}"
                del self.digests[client]
