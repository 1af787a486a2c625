"""The base of all settings: typed, keyword-only, frozen, and checked when built."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from fedward.core.errors import FedwardError, format_suggestion


class Options(BaseModel):
    """Declare settings as annotated class attributes. A wrong or unknown one raises FedwardError."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise FedwardError("; ".join(self._format_error(detail) for detail in error.errors())) from None

    # Without this flag pydantic calls __init__ for nested settings too, and their errors lose the path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_bool_for_number(cls, raw_value: Any, validate: Callable[[Any], Any]) -> Any:
        value = validate(raw_value)
        if isinstance(raw_value, bool) and not isinstance(value, bool):
            raise FedwardError(f"give a number, not {str(raw_value).lower()}")
        return value

    @classmethod
    def _format_error(cls, detail: Mapping[str, Any]) -> str:
        path = [str(part) for part in detail["loc"]]
        key = ".".join(path)
        if detail["type"] == "extra_forbidden":
            return f"{cls.__name__} has no setting {key!r}; {format_suggestion(key, cls._list_sibling_keys(path))}"
        if detail["type"] == "value_error":
            cause = str(detail["ctx"]["error"])
            return f"{key}: {cause}" if key else cause
        if detail["type"] == "missing":
            return f"{cls.__name__} needs the setting {key!r}"
        return f"{key}: {detail['msg']}, got {detail['input']!r:.80}"

    @classmethod
    def _list_sibling_keys(cls, path: list[str]) -> list[str]:
        section: Any = cls
        for name in path[:-1]:
            if name in getattr(section, "model_fields", {}):
                section = section.model_fields[name].annotation
        return [".".join([*path[:-1], name]) for name in getattr(section, "model_fields", {})]
