"""The command line as one of srun's tasks, with a stand-in: python -m tests.cluster.in_a_task STAND_IN WORD…"""

import sys
import time

import torch
import torch.distributed as dist

from exptrain import cli
from exptrain.run import runner
from exptrain.system import slurm
from exptrain.training.device import Device
from tests import mine

WAIT_TIME = 6


def slow_ending():
    """The leader is busy after the training, as it is when MLflow is slow."""
    runner.draw_curves = lambda *_: time.sleep(WAIT_TIME + 3)


def gpus_that_do_not_compute():
    """The mock lets a rank choose its GPU. It then computes on the CPU, and merges through gloo."""
    take_gpu, new_group = Device.take_gpu, dist.new_group

    def note_gpu(index):
        mine.note("gpus", gpu=slurm.visible_gpus()[index])

    def take_and_stay_on_cpu(device, index):
        take_gpu(device, index)
        device.current, device.type = torch.device("cpu"), "cpu"

    torch.cuda.set_device, torch.cuda.Stream, Device.take_gpu = note_gpu, object, take_and_stay_on_cpu
    torch.cuda.init = lambda: None  # The mock lists the visible GPUs, but once it is started it has only one.
    dist.new_group = lambda **options: new_group(**options | {"backend": "gloo"})
    runner.draw_curves = runner.draw_predictions = lambda *_: None


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.exit(cli.main(sys.argv[2:]))
