"""Resolves a path to the files of one checkpoint: a single file, shards, or a `save_pretrained` directory."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedward.core.errors import FedwardError
from fedward.core.files import read_text
from fedward.data.sources import wrap_read_errors

_MAX_INDEX_BYTES = 64 << 20
_SHARD_NAME = re.compile(r"(.*)[-_](\d+)([-_]of[-_](\d+)\.\w+)")
_SUFFIXES = re.compile(r"([-_]\d+[-_]of[-_]\d+)?(\.(safetensors|npz|pt|pth|ckpt|bin|tar|index|json))*$", re.IGNORECASE)
_PRETRAINED_NAME = re.compile(r"(\w+_)?model([-.].*)?\.(safetensors|bin)(\.index\.json)?")


def get_checkpoint_stem(path: Path) -> str:
    """Return a checkpoint's name without its shard number and suffixes."""
    return _SUFFIXES.sub("", path.name, count=1)


def list_pretrained_files(directory: Path) -> list[Path]:
    """Return the weight and index files that `save_pretrained` wrote to `directory`."""
    with wrap_read_errors(directory):
        return sorted(path for path in directory.iterdir() if _PRETRAINED_NAME.fullmatch(path.name))


def list_shards(path: Path) -> list[Path]:
    """Return all the files of the checkpoint that `path` is an index or a shard of. Any other file is one shard."""
    if path.name.endswith(".index.json"):
        with wrap_read_errors(path):
            names = set(json.loads(read_text(path, _MAX_INDEX_BYTES))["weight_map"].values())
            shards = {path.with_name(name) for name in names}  # rejects a name that has a directory in it
        if not shards or not all(shard.is_file() for shard in shards):
            raise FedwardError(f"{path} lists no shards, or one that is missing")
        return sorted(shards.union(_list_numbered_shards(min(shards))))
    return _list_numbered_shards(path)


def group_checkpoints(paths: Iterable[Path]) -> list[Path]:
    """Return one path for each checkpoint among `paths`: its index file if that is among them, else its first."""
    shards = {}
    for path in paths:
        shards[path] = {path}
        with suppress(FedwardError):  # reading the checkpoint reports the error
            shards[path] = set(list_shards(path))
    indexed = {shard for path in shards if path not in shards[path] for shard in shards[path]}
    first_paths: dict[frozenset[Path], Path] = {}
    for path in shards:
        if path not in indexed:
            first_paths.setdefault(frozenset(shards[path]), path)
    return list(first_paths.values())


def _list_numbered_shards(path: Path) -> list[Path]:
    if not (match := _SHARD_NAME.fullmatch(path.name)):
        return [path]
    with wrap_read_errors(path.parent):
        siblings = ((sibling, _SHARD_NAME.fullmatch(sibling.name)) for sibling in path.parent.iterdir())
        shards = sorted(sibling for sibling, other in siblings if other and other.group(1, 3) == match.group(1, 3))
    if len(shards) != int(match[4]):
        raise FedwardError(f"{path} is one of {int(match[4])} shards, but its directory has {len(shards)}")
    return shards
