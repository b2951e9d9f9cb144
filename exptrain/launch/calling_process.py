"""Training in the process that called `exptrain.train`, when its forks cannot.

Where torch sees a GPU, `backward()` starts threads, after which torch refuses it in any forked process. Nor can a
forked process use CUDA once its parent has.
"""

import contextlib
import contextvars
import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from exptrain.config import targets
from exptrain.config.hydra_job import enter_working_directory
from exptrain.config.resolved import Config
from exptrain.launch.supervisor import Supervisor
from exptrain.storage.folder import RunFolder
from exptrain.system import process
from exptrain.system.flags import StopFlag
from exptrain.training.job import build_job
from exptrain.training.state.borrowing import borrowed, surroundings_kept
from exptrain.training.torch_internals import optimizers_leave_gpus_alone


def train_here(
    config: Config, given: dict[str, Any], folder: RunFolder, stop: StopFlag, listener: Callable[[Any], None]
) -> None:
    """Does the work of the supervisor and of one rank, and leaves the process and the `given` objects as they were."""
    if isinstance(model := given.get("model"), torch.nn.Module) and any(map(is_lazy, model.parameters())):
        given = given | {"model": copy.deepcopy(model)}  # Lazy layers change their class, which cannot be undone.
    roots = {name: value for name, value in given.items() if name != "data"}

    def supervise() -> None:
        process.in_place_of_fork.set(lambda: borrowed(roots))
        torch.set_num_threads(1)
        torch.set_grad_enabled(True)
        job = build_job(config.settings, given, began_with=folder.preprocessing())
        roots.update(job.code_roots(), hooks=job.hooks)
        Supervisor(config, given, folder, stop, job=job).run(process.Direct(listener))

    with contextlib.ExitStack() as afterwards:
        for context in (surroundings_kept(), borrowed(roots), optimizers_leave_gpus_alone(), process.children_ended()):
            afterwards.enter_context(context)
        afterwards.callback(targets.take_from_python, {})
        if not dist.is_initialized():
            afterwards.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        enter_working_directory(config.settings, folder.places())
        contextvars.copy_context().run(supervise)
