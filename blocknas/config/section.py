"""The base class of the tables in a job file."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class SettingsSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickle. Keys that were added after the pickle was written get their defaults."""
        defaults = {name: field.get_default() for name, field in type(self).model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})
