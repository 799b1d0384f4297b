"""`IndexedWeight`, the `.weight` of a table that is not one tensor."""

import weakref
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from embank.errors import UsageError
from embank.tables.watched import Watcher, watch

_BY_ID = "Index it by ids, as in weight[ids] and weight[ids] = values"


class _NeedsAllRows(UsageError, AttributeError):
    """Being an AttributeError too, it lets `hasattr` answer."""


class IndexedWeight:
    """The `.weight` of a module with `storage=` or `ids=`. It reads and writes rows by id, and refuses the rest."""

    ndim = 2

    def __init__(self, module: Any) -> None:
        self.module = weakref.proxy(module)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.module.tables[0].rows, self.module.tables[0].dim])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def dtype(self) -> torch.dtype:
        return self.module.tables[0].dtype

    @property
    def device(self) -> torch.device:
        return self.module.device

    @property
    def requires_grad(self) -> bool:
        return self.module.trainer.handles[0].requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.module.trainer.handles[0].requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def __getitem__(self, index: Any) -> Tensor:
        """A lookup, whose gradient trains the rows."""
        rows = self.module.look_up_rows(self._ids(index))
        if rows.requires_grad:
            return rows
        refusal = f"these rows are a copy, so a change would not reach the table. {_BY_ID}"
        return watch(rows, Watcher(lambda _: None, refusal=refusal)) if isinstance(index, int) else rows

    def __setitem__(self, index: Any, values: Tensor | float) -> None:
        ids, dim = self._ids(index), self.shape[1]
        values = torch.as_tensor(values).expand(*ids.shape, dim)
        self.module.write("weight", ids.reshape(-1), values.reshape(-1, dim))

    def _ids(self, index: Any) -> Tensor:
        if not isinstance(index, int | list | Tensor):
            self._refuse(f"indexing by a {type(index).__name__}")
        return torch.as_tensor(index, device=self.device)

    def _refuse(self, what: str) -> NoReturn:
        raise _NeedsAllRows(
            f"{what} needs the whole weight, which a table with storage= or ids= does not have. {_BY_ID}. Give it "
            "first values with init=, and an L2 term with the optimizer's weight_decay="
        )

    def __getattr__(self, name: str) -> NoReturn:
        self._refuse(f".{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad"):
            self._refuse(f".{name}")
        super().__setattr__(name, value)

    def _operator(self, *_: Any) -> NoReturn:
        self._refuse("arithmetic")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = __iter__ = _operator
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __neg__ = __abs__ = _operator

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        cls._refuse(cls, func.__name__)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"IndexedWeight({self.shape[0]} x {self.shape[1]}, {self.dtype})"
