"""A second device for torch. It computes on the CPU, and like a GPU it mixes with neither CPU tensors nor numpy."""

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CROSSING = (aten.copy_.default, aten._to_copy.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        form = {"strides": values.stride(), "dtype": values.dtype, "device": "simulated:0"}
        tensor = cls._make_wrapper_subclass(cls, values.shape, **form)
        tensor.behind = values
        return tensor

    def tolist(self):
        return self.behind.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return compute(function, args, kwargs or {})


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return compute(function, args, kwargs or {})


def compute(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_remote = any(isinstance(tensor, Remote) for tensor in tensors)
    strays = [t for t in tensors if not isinstance(t, Remote) and (t.ndim or "_fused_" in str(function))]
    if is_remote and strays and function not in CROSSING:
        raise RuntimeError(f"{function} got tensors on two devices")
    if kwargs.get("device") is not None:
        is_remote, kwargs = kwargs["device"].type != "cpu", kwargs | {"device": torch.device("cpu")}
    args, kwargs = tree_map_only(Remote, lambda tensor: tensor.behind, (args, kwargs))
    result = function(*args, **kwargs)
    given = {id(getattr(tensor, "behind", tensor)): tensor for tensor in tensors if function._schema.is_mutable}
    return tree_map_only(torch.Tensor, lambda t: given.get(id(t), Remote(t) if is_remote else t), result)


def take(device, index):
    """In the place of `Device.take_gpu`. It changes torch for good, which does no harm in a rank."""
    backend_registration._setup_privateuseone_for_python_backend("simulated")
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    Dispatch().__enter__()
    device.current, device.type = torch.device("simulated", index), "simulated"
    device._upload = lambda value: value.to(device.current)
