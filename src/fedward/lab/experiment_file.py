"""Reads an experiment from a preset or a TOML file, with the changes from the command line."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.files import read_text
from fedward.lab.config.settings import Experiment, with_changes

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}

_MAX_BYTES = 2**20
_MAX_DEPTH = 8
_PATH_KEYS = ("path", "ood")
# One of a factor's values. Commas inside quotes, brackets or braces do not end it.
_FACTOR_VALUE = re.compile(r"""\s*(?:"[^"]*"|'[^']*')\s*(?=,|$)|(?:\[[^\]]*\]|\{[^}]*\}|[^,])+""")
_LITERALS = {"null": None, "true": True, "false": False}


def read_experiment(source: str | Path, changes: Iterable[str] = ()) -> Experiment:
    """Read and validate an experiment.

    Args:
        source: A preset's name, or the path of a TOML file.
        changes: Overrides, each written `key=value` as for `--set`.
    """
    return Experiment(**with_changes(_read_settings(str(source), Path(), ()), dict(map(parse_change, changes))))


def get_preset_summary(name: str) -> str:
    """Return the preset's one-line description."""
    return PRESETS[name].read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def parse_change(change: str) -> tuple[str, Any]:
    """Parse `key=value` into a dotted key and its value."""
    key, equals, text = change.partition("=")
    if not equals or not key.strip() or key.count(".") > _MAX_DEPTH:
        raise FedwardError(f"write a setting as key=value, such as rounds=30; got {change!r:.100}")
    return _normalise_key(key), parse_value(text)


def parse_factors(factors: Iterable[str]) -> dict[str, list[Any]]:
    """Parse each `key=v1,v2` into a key and its values. A list goes in brackets, and text with a comma in quotes."""
    parsed: dict[str, list[Any]] = {}
    for factor in factors:
        key, _ = parse_change(factor)
        texts = _FACTOR_VALUE.findall(factor.partition("=")[2])
        parsed.setdefault(key, []).extend(map(parse_value, dict.fromkeys(filter(None, map(str.strip, texts)))))
        if not parsed[key]:
            raise FedwardError(f"give {key} some values, such as {key}=0.1,0.5")
    return parsed


def parse_value(text: str) -> Any:
    """Parse a TOML value. Text needs no quotes, and `null` means the default."""
    text = text.strip()
    # As a string, the False of `norm=False` would be truthy.
    if text.lower() in _LITERALS:
        return _LITERALS[text.lower()]
    if re.fullmatch(r"[+-]?(\.\d+|\d+\.)", text):
        return float(text)
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, bool | int | float | str | list | dict) else text


def _read_settings(source: str, directory: Path, ancestors: tuple[Path, ...]) -> dict[str, Any]:
    path = PRESETS.get(source.lower()) or directory / Path(source).expanduser()
    if not path.is_file():
        raise FedwardError(f"{source!r} is neither a file nor a preset; {format_suggestion(source, PRESETS)}")
    if path.resolve() in ancestors:
        raise FedwardError(f"{path} extends itself")
    text = read_text(path, _MAX_BYTES)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FedwardError(f"{path} is not valid TOML: {error}") from None
    if not (settings := _flatten_table(table, path)):
        raise FedwardError(f'{path} holds no settings; start from a preset with extends = "tiny"')
    base = settings.pop("extends", None)
    inherited = {} if base is None else _read_settings(str(base), path.parent, (*ancestors, path.resolve()))
    return with_changes(inherited, settings)


def _flatten_table(table: dict[str, Any], path: Path, prefix: str = "") -> dict[str, Any]:
    """Return the values by dotted key. A relative path is resolved against the file's directory, if it exists there."""
    if prefix.count(".") > _MAX_DEPTH:
        raise FedwardError(f"{path} nests its sections more than {_MAX_DEPTH} deep")
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = _normalise_key(prefix + name)
        if _normalise_key(name) in _PATH_KEYS and isinstance(value, str) and (path.parent / value).exists():
            value = str(path.parent / value)
        entries = _flatten_table(value, path, f"{key}.") if isinstance(value, dict) else {key: value}
        if duplicates := flat.keys() & entries.keys():
            raise FedwardError(f"{path} sets {min(duplicates)!r} twice")
        flat |= entries
    return flat


def _normalise_key(key: str) -> str:
    """Convert `key` to lower case, except a user's `module:Object`."""
    parts = [part.strip() for part in key.split(".")]
    plugin_index = next((index for index, part in enumerate(parts) if ":" in part), 0)
    return ".".join(part if ":" in part or 0 < i < plugin_index else part.lower() for i, part in enumerate(parts))
