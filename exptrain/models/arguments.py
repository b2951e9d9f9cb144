"""Types for the built-in models' arguments. A config's values are checked against their ranges."""

from typing import Annotated

from pydantic import BeforeValidator, Field

Width = Annotated[int, Field(ge=1, le=1 << 20)]
Widths = Annotated[list[Width], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Shape = list[int]
