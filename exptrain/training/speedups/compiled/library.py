"""Programs on disk, in Inductor's cache. Each is compiled once, however many runs ask for it at a time."""

import ctypes
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch._inductor.runtime.cache_dir_utils import cache_dir

from exptrain.system.operating_system import processor_facts
from exptrain.training.speedups.compiled import products, thin_convolutions
from exptrain.training.speedups.compiled.backward import Joint, Recipe
from exptrain.training.speedups.compiled.capture import Call
from exptrain.training.speedups.compiled.choice import compiler
from exptrain.training.speedups.compiled.program import Program

_INDUCTOR = {
    "fallback_random": True,  # Dropout draws what it draws in eager code.
    "layout_optimization": False,  # speedups/convolutions.py has chosen the memory format.
    "compile_threads": 1,
    "cpp.vec_isa_ok": True,  # Or it starts a Python for each instruction set, to try it.
    "aot_inductor.precompile_headers": False,  # They take longer to make than they save on a few programs.
    "aot_inductor.custom_ops_to_c_shims": products.DECLARATIONS | thin_convolutions.DECLARATIONS,
}
_SOURCES = (
    *("backward.py", "batch_norm.py", "library.py", "ranges.py"),
    *("products.py", "products.cpp", "thin_convolutions.py", "thin_convolutions.cpp", "thin_pooling.py", "vectors.h"),
)
_FLAGS = "-O3", "-march=native", "-ffp-contract=fast", "-std=c++17", "-shared", "-fPIC"


def folder_of(call: Call, recipe: Recipe) -> Path:
    """Named by all that the program depends on. The tensors' values are not part of that."""
    forms = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in call.inputs]
    memories = [tensor.untyped_storage().data_ptr() for tensor in call.inputs]
    constants = [tensor.tolist() for tensor in call.graph.state_dict().values()]
    code = [graph.code for graph in call.graphs()]
    key = code, forms, list(map(memories.index, memories)), constants, recipe, torch.get_default_dtype()
    return _shelf() / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def provide(folder: Path, joint: Callable[[], Joint], threads: int) -> bool:
    """Compiles what is missing or damaged, and returns whether the program was. It is for a throwaway process."""
    with ThreadPoolExecutor(1) as meanwhile:
        of_products = meanwhile.submit(_once, _shelf() / "products", _compile_products)
        was_missing = _once(folder, lambda scratch: _compile(joint(), threads, scratch))
    of_products.result()
    return was_missing


def is_there(folder: Path) -> bool:
    return _is_whole(_shelf() / "products") and _is_whole(folder)


def load(folder: Path) -> Program:
    ctypes.CDLL(str(_shelf() / "products" / "products.so"), ctypes.RTLD_GLOBAL)
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / "step.so"), 1)  # type: ignore[call-arg]
    return Program(runner.run, **json.loads((folder / "traits.json").read_text()))


def _compile(joint: Joint, threads: int, folder: Path) -> None:
    options: dict[str, Any] = _INDUCTOR | {"cpp.threads": threads, "aot_inductor.output_path": str(folder / "step.so")}
    with torch.no_grad():
        torch._inductor.aot_compile(joint.graph, tuple(joint.inputs), options=options)
    for file in folder.rglob("*.wrapper.json"):  # It lists the calls back into Python.
        file.rename(folder / "step.json")
    traits = {"differentiated": joint.differentiated, "written": joint.written, "draws": joint.draws}
    (folder / "traits.json").write_text(json.dumps(traits))


def _compile_products(folder: Path) -> None:
    root = Path(torch.__file__).parent
    inputs = f"-I{root / 'include'}", products.SOURCE, thin_convolutions.SOURCE, f"-L{root / 'lib'}", "-ltorch_cpu"
    subprocess.run([compiler(), *_FLAGS, *inputs, "-o", folder / "products.so"], check=True)


def _once(folder: Path, make: Callable[[Path], None]) -> bool:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if is_missing := not _is_whole(folder):
            make(Path(scratch))
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for file in (file for file in Path(scratch).iterdir() if re.fullmatch(r"\w+\.(so|json)", file.name)):
                file.rename(folder / file.name)
            (folder / "checksums").write_text(_checksums(folder))
    return is_missing


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "checksums").read_bytes() == _checksums(folder).encode()
    except OSError:
        return False


def _checksums(folder: Path) -> str:
    return json.dumps({file.name: zlib.crc32(file.read_bytes()) for file in sorted(folder.glob("*.*"))})


@functools.cache
def _shelf() -> Path:
    """One for each processor, torch and version of this package, since a cache may be shared between machines."""
    sources = [file.read_bytes() for file in (Path(__file__).with_name(name) for name in _SOURCES)]
    features = re.findall(r"^(?:flags|Features)\s*:.*", processor_facts(), re.MULTILINE)[:1]
    key = sources, features, torch.__version__, torch.version.git_version, os.environ.get("ATEN_CPU_CAPABILITY")
    return Path(cache_dir()) / "exptrain" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
