"""The base class of every section of the settings, and number types that refuse `true`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator


def _refuse_truth_values(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Int = Annotated[int, BeforeValidator(_refuse_truth_values)]
Float = Annotated[float, BeforeValidator(_refuse_truth_values)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_assignment=True,
        use_attribute_docstrings=True,
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Help text may be wrapped in the source, but tables and messages need it on one line."""
        for field in cls.model_fields.values():
            field.description = field.description and field.description.replace("\n", " ")

    @field_validator("*", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value
