"""`DenseSteps`: tells a publisher whether the dense optimizers have caught up with the tables' step."""

import gc
import weakref

from torch import Tensor, nn
from torch.optim import Optimizer

from embank._util.torch_internals import version_of
from embank.engine.handles import Handle


class DenseSteps:
    """Finds the gradients that torch's optimizers have yet to apply.

    Nothing links `extra` to its optimizers, so all in the process count. One that has nothing to do with it can only
    delay a version, and only while it holds a gradient that is newer than this object.
    """

    def __init__(self) -> None:
        self._optimizers = weakref.WeakSet[Optimizer]()
        self._applied: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by a parameter's id: a gradient, its version
        self._has_looked_again = False
        for optimizer in _all_optimizers():
            self.note_step(optimizer)

    def note_step(self, optimizer: Optimizer) -> set[int]:
        """Records that its gradients are applied, and returns the ids of its parameters."""
        self._optimizers.add(optimizer)
        gradients = _gradients([optimizer])
        self._applied |= {key: (weakref.ref(one), version_of(one)) for key, one in gradients.items() if one is not None}
        return set(gradients)

    def awaited(self) -> set[int]:
        """The ids of the parameters that have a gradient which no step has applied."""
        if not self._has_looked_again:  # optimizers may be made after the publisher
            self._optimizers.update(_all_optimizers())
            self._has_looked_again = True
        gradients = _gradients(list(self._optimizers))
        return {key for key, one in gradients.items() if one is not None and not self._is_applied(key, one)}

    def _is_applied(self, key: int, gradient: Tensor) -> bool:
        known = self._applied.get(key)
        return known is not None and known[0]() is gradient and known[1] == version_of(gradient)


def _all_optimizers() -> list[Optimizer]:
    """torch keeps no list of them, and its hooks show one only at its first step, which is too late for that step."""
    kinds = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [one for one in gc.get_referrers(*kinds) if type(one) in kinds]


def _gradients(optimizers: list[Optimizer]) -> dict[int, Tensor | None]:
    """By the id of each dense parameter."""
    # A wrapper has no groups of its own, and neither has an optimizer that is half built.
    groups = [group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())]
    return {
        id(one): one.grad
        for group in groups
        for one in group.get("params", ())
        if type(one) is Tensor or (isinstance(one, nn.Parameter) and not issubclass(type(one), Handle))
    }
