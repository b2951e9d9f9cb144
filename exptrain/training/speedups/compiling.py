"""`trainer.compile`. Each rank compiles its own model in place, so the names of its weights stay as they are."""

import importlib
import os
import shutil

import torch

from exptrain.errors import ConfigError, suggest


def backend_for(asked: bool | str) -> tuple[str | None, list[str]]:
    """Before the fork: checks what was asked for. Also returns notes."""
    if not asked:
        return None, []
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Else each rank starts a process for every core.
    dynamo = importlib.import_module("torch._dynamo")
    dynamo.config.suppress_errors = True  # What cannot be compiled runs as it is, and the rank's log says why.
    backend, known = "inductor" if asked is True else asked, torch.compiler.list_backends(())
    if backend not in known:
        raise ConfigError(f"trainer.compile={asked}: should be true, false or a backend. {suggest(backend, known)}")
    if backend == "inductor" and not shutil.which(os.environ.get("CXX", "g++")):
        return None, ["trainer.compile needs a C++ compiler, as g++ or in CXX. The model runs as it is."]
    return backend, ["The first step compiles the model, which may take minutes and counts as training."]
