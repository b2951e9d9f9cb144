"""What the pictures of runs and of sweeps share."""

import io
import warnings
from typing import Any

_MAKER = "exptrain"
SIGNATURE = f"Software\0{_MAKER}".encode()
"""Near the start of each picture, which tells it from a user's file of the same name."""


def new_figure(width: float, height: float, **options: Any) -> Any:
    from matplotlib.figure import Figure  # Importing it is slow.

    return Figure(figsize=(width, height), **options)


def as_png(figure: Any) -> bytes:
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # Such as of letters that the font lacks.
        figure.savefig(picture, format="png", dpi=100, metadata={"Software": _MAKER}, pil_kwargs={"compress_level": 3})
    return picture.getvalue()


def literal(value: Any, longest: int = 40) -> str:
    """A user's text on one line, and never a formula. A long one loses its middle, since names differ at both ends."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(value))
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-((longest - 1) // 2) :]}"
    return text.replace("$", r"\$")
