"""What a model's state dict leaves out, and a checkpoint holds too: `requires_grad`, and attributes that changed."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn, optim

from exptrain.training import storable
from exptrain.training.device import CPU, moved
from exptrain.training.state.objects import Missing, ObjectWatch
from exptrain.training.state.tensors import TensorWatch, assign
from exptrain.training.torch_internals import has_gradient_hooks
from exptrain.training.weights import PRUNED


class ModelAttributes:
    """Made from the model as it was built, so that whatever differs later is the work of training."""

    def __init__(self, code_roots: Mapping[str, Any], note: Callable[[str], None], *, is_merged: bool) -> None:
        """`is_merged` says that all ranks have the same attributes."""
        model: nn.Module = code_roots[""]
        self._model, self._note, self._is_merged = model, note, is_merged
        self._with_globals = ObjectWatch(code_roots)
        self._objects = ObjectWatch({"": model}, follows_functions=False)
        self._optimizers = {n: o for n, o in self._objects.owners.items() if isinstance(o, optim.Optimizer)}
        """Those that the model holds and steps itself."""
        self._hooked = self._hooked_now()
        self._keys = set(model.state_dict())
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        self._tensors = TensorWatch({n: t for n, t in self._objects.tensors().items() if id(t) not in saved})
        self._tensors.mark()

    def state_dict(self) -> dict[str, Any]:
        model, places = self._model, self._objects.places
        saved = model.state_dict().keys()
        notes = [made_late(name) for name in sorted(saved - self._keys) if not name.endswith(PRUNED)][:1]
        notes += [
            f"The model gives {name} a hook as it runs, which a checkpoint cannot hold. After resume it is gone, "
            "unless the model registers it again. Register it in __init__."
            for name in sorted(self._hooked_now() - self._hooked)[:1]
        ]
        in_model = self._objects.changed()
        notes += [
            f"Training changes {name}, which is outside the model, so after resume it has its first value again."
            for name in self._with_globals.changed()
            if name not in places
        ][:1]
        of_optimizers = tuple(f"{name}." for name in self._optimizers)
        changed = (n for n in in_model if n not in saved and not n.startswith(of_optimizers))
        replaced = {name: places[name].get() for name in changed}
        written = {name: self._tensors.named[name].detach().clone() for name in self._tensors.changed()}
        # Loading the weights prunes the new model's layers in the same way.
        pruned = tuple(name.rpartition(".")[0] + "." for name in saved - self._keys if name.endswith(PRUNED))
        replaced = {name: value for name, value in replaced.items() if not name.startswith(pruned)}
        # Restoring only some of them might leave the model in a state that it never was in.
        for name in [name for name, value in replaced.items() if value is Missing or not storable.is_data(value)][:1]:
            notes += [f"The model changes {name}, which a checkpoint cannot hold. After resume it is as it was built."]
            replaced, written = {}, {}
        for name in [] if self._is_merged else [*replaced, *written][:1]:
            notes += [f"The model changes {name}, which is not in its state dict, so each worker keeps its own."]
        for note in notes:
            self._note(note)
        state = {
            "notes": notes,
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()},
            "requires_grad": {name: tensor.requires_grad for name, tensor in model.named_parameters()},
            "replaced": {self._objects.address_of(name): value for name, value in replaced.items()},
            "written": written,
        }
        return moved(state, CPU)  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model, device = self._model, next(self._model.parameters()).device
        for note in state["notes"]:
            self._note(note)
        for name in state["optimizers"].keys() & self._optimizers.keys():
            self._optimizers[name].load_state_dict(state["optimizers"][name])
        for name, tensor in model.named_parameters():
            tensor.requires_grad_(state["requires_grad"].get(name, tensor.requires_grad))
        for name, tensor in state["written"].items():
            assign(self._tensors.named[name], tensor.to(self._tensors.named[name].device))
        for address, value in moved(state["replaced"], device).items():
            if place := self._objects.place_at(address):
                place.set(value)

    def _hooked_now(self) -> set[str]:
        return {name for name, tensor in self._model.named_parameters() if has_gradient_hooks([tensor])}


def made_late(name: str) -> str:
    return (
        f"The model makes {name} only as it runs. As in a plain loop, it trains only if it is given to the "
        "optimizer. A new model cannot load it, so resume and predict will fail. "
        "Make it in __init__, or use one of torch's lazy layers."
    )
