"""Arrays in, arrays out: the interface that each back end implements."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from embank.errors import ConfigError
from embank.kernels import cpu
from embank.kernels.arrays import BadInput, Gradient, Layout, Problem, RowIndex

if TYPE_CHECKING:
    from embank.kernels.rules import Program

Shape = tuple[tuple[int, ...], torch.dtype]


class Backend(Protocol):
    """The kernels of one module on one device. It also collects the faults that they find."""

    reaches_host: bool  # whether it has memory of its own, and can read the host's as well

    def allocate(self, shapes: Sequence[Shape], on_host: bool = False) -> list[Tensor]:
        """Memory for columns."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for an output."""

    def upload(self, array: np.ndarray) -> Tensor:
        """`array` on the device, without waiting for it."""

    def fill(self, tables: np.ndarray, program: "Program") -> None:
        """Runs `program`, which reads no gradient, on every row of `tables`."""

    def reinitializer(self, tables: np.ndarray, programs: Sequence["Program"]) -> Callable[[], None]:
        """A call that resets the rows which the tables' id maps have given to new ids since the last call.

        A row's weights come from its table's program, keyed by its owner. The table's `options` are the program's two,
        and then the first value of each state.
        """

    def row_index(self, row_ids: Tensor, states: Tensor) -> RowIndex:
        """An empty index for the dynamic map that has these arrays."""

    def bind(
        self, tables: np.ndarray, dtype: torch.dtype, on_bad_id: Problem | None, memory: object = None
    ) -> "Kernels":
        """Kernels over `TABLE` records, with outputs of `dtype`. Without `on_bad_id`, bad ids are counted.

        They keep `memory` alive, so that a lookup survives another thread's moving or closing the tables.
        """

    def take_bad_input(self, wait: bool = False) -> BadInput | None:
        """The first fault since the last call. Unless `wait` is set, one still on its way is left for later."""

    def skipped(self) -> list[int]:
        """How many bad ids each feature has had."""


class Kernels(Protocol):
    """A fixed set of tables. `base` is added to their addresses, so that one set can serve many buffers."""

    @property
    def backend(self) -> Backend: ...

    def lookup(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        out: Tensor,
        save: bool,
        base: int = 0,
        addresses: Tensor | None = None,
        private: bool = False,
    ) -> Any:
        """Fills `out`. With `save`, returns what `save` would.

        For tables under a GPU's cache, `addresses` has the address of each id's weights. Arrays that are
        `private` will never change, and so need no copy.
        """

    def rows_of(self, layout: Layout, ids: Tensor, offsets: Tensor, check: bool = True) -> Tensor:
        """Each id's row, `NO_ROW` or `BAD_ROW`, as int64, where all tables have an `id_space`. `check` finds faults."""

    def observe(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor,
        rows: Tensor,
        copies: Tensor | None,
        chosen: Tensor,
        admits: bool,
    ) -> None:
        """Counts a batch that has passed `rows_of` in the maps of the tables for which the int64 `chosen` is 1.

        `copies` has how often each id counts, as int32. If any of the maps `admits`, `rows` gets the new ids' rows.
        """

    def end_step(self, chosen: Tensor) -> None:
        """Settles the new rows of all dynamic maps and marks them as changed, and advances the `chosen` clocks."""

    def save(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Any:
        """A private copy of a batch that has passed its lookup, to be a `Gradient.batch`."""

    def weight_gradient(self, batch: Any, values: Tensor) -> Tensor:
        """The gradient of the per-sample weights."""

    def updater(self, programs: Sequence["Program | None"]) -> "Updater":
        """An update of the tables that have a program."""

    def squares(self, gradients: Sequence[Gradient]) -> Tensor:
        """Per table, the squared norm of its gradient, in float64."""

    def sums(self, gradients: Sequence[Gradient], tables: frozenset[int]) -> dict[int, tuple[Tensor, Tensor]]:
        """Per table, its distinct rows in order, and their gradients."""


class Updater(Protocol):
    def __call__(self, gradients: Sequence[Gradient], skip: Tensor | None = None, base: int = 0) -> None:
        """Counts a step and updates each distinct row once, unless `skip` is non-zero."""


def backend_for(device: torch.device, features: int) -> Backend:
    if device.type not in BACKENDS:
        raise ConfigError(f"tables can live on 'cpu', 'cuda' or 'meta', not on {str(device)!r}")
    return BACKENDS[device.type](device, features)


def _cpu_backend(device: torch.device, features: int) -> Backend:
    return cpu.CpuBackend(features)


def _gpu_backend(device: torch.device, features: int) -> Backend:
    try:
        from embank.kernels.gpu import GpuBackend
    except ModuleNotFoundError as error:
        raise ConfigError(f"tables on {device} need Triton: {error}") from error
    return GpuBackend(device, features)


# By device type. Each is imported at first use: Triton may be absent, and a GPU job need not load Numba.
BACKENDS: dict[str, Callable[[torch.device, int], Backend]] = {"cpu": _cpu_backend, "cuda": _gpu_backend}


def allocate(backend: Backend | None, shapes: Sequence[Shape], on_host: bool = False) -> list[Tensor]:
    """Memory that can be changed in place outside inference mode. Without a back end, it is on the meta device."""
    with torch.inference_mode(False):
        if backend is None:
            return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes]
        return backend.allocate(shapes, on_host)


def resolved(device: torch.device | str | int) -> torch.device:
    """`device` with its index filled in, so that it compares equal to those of tensors."""
    return torch.empty(0, device=device).device
