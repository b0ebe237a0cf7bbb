"""Types for the values of `[settings.NAME]`, and the check of a table against them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from podium.errors import InputError, suggest_name

type SettingTypes = Mapping[str, Any]
"""Each valid key, with a type annotation that pydantic checks its value against."""

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]
NonNegativeFloat = Annotated[FiniteFloat, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]
PositiveInts = Annotated[Sequence[PositiveInt], Field(min_length=1)]


def check_setting_types(settings: Mapping[str, Any], types: SettingTypes) -> None:
    """Check every key and value of a table of settings. Values are never converted.

    Args:
        settings: The user's keys and values.
        types: The valid keys and their types.

    Raises:
        InputError: A key is not in `types`, or its value does not have that type.
    """
    for key, value in settings.items():
        if key not in types:
            hint = suggest_name(key, types) if types else "It takes no settings."
            raise InputError(f"unknown key {key!r}. {hint}")
        plain_value = value.item() if isinstance(value, np.generic) else value
        try:
            TypeAdapter(types[key]).validate_python(plain_value, strict=True)
        except ValidationError as error:
            raise InputError(f"{key} = {value!r} is invalid. {error.errors()[0]['msg']}.") from None
