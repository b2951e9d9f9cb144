"""What a model's state dict leaves out, and a checkpoint holds too: `requires_grad`, and attributes that changed."""

from collections.abc import Callable
from typing import Any

from torch import nn

from exptrain.training import storable
from exptrain.training.device import CPU, moved
from exptrain.training.state.objects import Missing, ObjectWatch
from exptrain.training.state.tensors import TensorWatch, assign


class ModelAttributes:
    """Made from the model as it was built, so that whatever differs later is the work of training."""

    def __init__(self, model: nn.Module, note: Callable[[str], None]) -> None:
        self._model, self._note = model, note
        self._objects = ObjectWatch({"": model}, follows_functions=False)
        self._keys = set(model.state_dict())
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        self._tensors = TensorWatch({n: t for n, t in self._objects.tensors().items() if id(t) not in saved})
        self._tensors.mark()

    def state_dict(self) -> dict[str, Any]:
        model, places = self._model, self._objects.places
        saved = model.state_dict().keys()
        for name in sorted(saved - self._keys)[:1]:
            self._note(made_late(name))
        changed = (name for name in self._objects.changed() if name not in saved)
        replaced = {name: places[name].get() for name in changed}
        # Restoring only some of them might leave the model in a state that it never was in.
        for name in [name for name, value in replaced.items() if value is Missing or not storable.is_data(value)][:1]:
            self._note(f"The model changes {name}, which a checkpoint cannot hold. After resume it is as it was built.")
            replaced = {}
        state = {
            "requires_grad": {name: tensor.requires_grad for name, tensor in model.named_parameters()},
            "replaced": {self._objects.address_of(name): value for name, value in replaced.items()},
            "written": {name: self._tensors.named[name].detach().clone() for name in self._tensors.changed()},
        }
        return moved(state, CPU)  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model, device = self._model, next(self._model.parameters()).device
        for name, tensor in model.named_parameters():
            tensor.requires_grad_(state["requires_grad"].get(name, tensor.requires_grad))
        for name, tensor in state["written"].items():
            assign(self._tensors.named[name], tensor.to(self._tensors.named[name].device))
        for address, value in moved(state["replaced"], device).items():
            if place := self._objects.place_at(address):
                place.set(value)


def made_late(name: str) -> str:
    return (
        f"The model makes {name} only as it runs. As in a plain loop, the optimizer does not train it, and a new "
        "model cannot load it, so resume and predict will fail. Make it in __init__, or use one of torch's lazy layers."
    )
