"""Tells whether the user's code for a model has changed since it trained."""

import ast
import contextlib
import sys
import zlib
from pathlib import Path

from torch import nn

from exptrain.config.settings import Spec
from exptrain.system.failure import is_users_file


def source_checksums(model: nn.Module, spec: Spec) -> dict[str, int]:
    """By module name, for the user's files that build the model or define a layer. Comments and layout do not count."""
    names = {kind.__module__ for layer in model.modules() for kind in type(layer).__mro__}
    checksums = {}
    for name in sorted(names | {str(spec.get("_target_", "")).rpartition(".")[0]}):
        if name != "__main__" and is_users_file(file := getattr(sys.modules.get(name), "__file__", None)):
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                checksums[name] = zlib.crc32(ast.unparse(ast.parse(Path(str(file)).read_bytes())).encode())
    return checksums


def notes_on_changes(before: dict[str, int], now: dict[str, int]) -> list[str]:
    return [
        f"The model's source in {sys.modules[name].__file__} has changed since training, so its results may differ."
        for name in now
        if before.get(name, now[name]) != now[name]
    ]
