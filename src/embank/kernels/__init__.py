"""The interface between the engine and its back ends: arrays in, arrays out.

A `Backend` allocates memory on one device and binds `Kernels` to a set of tables. `cpu/` implements both with Numba,
and `gpu/` with Triton. `arrays.py` has the records that they read, and `rules.py` the update rules that they compile.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from embank.errors import ConfigError
from embank.kernels import cpu
from embank.kernels.arrays import BadInput, Gradient, Layout, Problem, RowIndex, Shape

if TYPE_CHECKING:
    from embank.kernels.rules import Program


class Backend(Protocol):
    """One module's access to one device: it allocates, binds kernels, and collects the bad input that they find."""

    reaches_host: bool  # whether it has memory of its own, and can read the host's as well

    def allocate(self, shapes: Sequence[Shape], on_host: bool = False) -> list[Tensor]:
        """Allocates the tables' columns. A GPU puts them in page-locked host memory if `on_host` is set."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates an uninitialized output."""

    def upload(self, array: np.ndarray) -> Tensor:
        """Copies an int64 array to the device without synchronizing. A CPU shares its memory instead."""

    def fill(self, tables: np.ndarray, program: "Program") -> None:
        """Runs `program`, which reads no gradient, on every row of the `TABLE` records `tables`."""

    def reinitializer(self, tables: np.ndarray, programs: Sequence["Program"]) -> Callable[[], None]:
        """Returns a function that resets the rows which id maps have given to new ids since its last call.

        A row's weights come from its table's program, keyed by the row's id. The table's `options` are the program's
        two, and then the initial value of each optimizer state.
        """

    def row_index(self, row_ids: Tensor, states: Tensor) -> RowIndex:
        """Creates an empty hash index for the dynamic map that has these per-row arrays."""

    def bind(
        self, tables: np.ndarray, dtype: torch.dtype, on_bad_id: Problem | None, memory: object = None
    ) -> "Kernels":
        """Returns kernels over `TABLE` records, with outputs of `dtype`.

        A bad id is reported as the problem `on_bad_id` or, if that is None, skipped and counted. The kernels keep
        `memory` alive, so that a lookup survives another thread's moving or closing the tables.
        """

    def take_bad_input(self, wait: bool = False) -> BadInput | None:
        """Returns and clears the first bad input since the last call. A GPU synchronizes to look only with `wait`."""

    def skipped(self) -> list[int]:
        """Returns how many bad ids each feature has had."""


class Kernels(Protocol):
    """The lookup and update kernels, bound to a fixed set of tables.

    Where a method takes `base`, it is added to the tables' addresses, so that one binding can serve many buffers.
    """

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
        """Looks a batch up, and pools it into `out`. With `save`, it returns what the method `save` would.

        For tables under a GPU's cache, `addresses` has the address of each id's weights. `private` promises that the
        batch's tensors will never change, so that saving them needs no copy.
        """

    def rows_of(self, layout: Layout, ids: Tensor, offsets: Tensor, check: bool = True) -> Tensor:
        """Maps each id to its int64 row, `NO_ROW`, `BAD_ROW` or `PADDING`.

        All tables must have an `id_space`. With `check`, bad input is reported to the back end.
        """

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
        """Counts a batch's ids in the id maps of the tables whose int64 entry in `chosen` is 1.

        `rows` is the result of `rows_of`, and `copies` has how often each id counts, as int32. `admits` says that a map
        is dynamic: new ids then get rows, which are written to `rows`. If too few are free, it evicts ids that no batch
        has had since the last step.
        """

    def end_step(self, chosen: Tensor) -> None:
        """Turns all `NEW` rows `USED`, marks them and the freed ones as changed, and advances the `chosen` clocks."""

    def save(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Any:
        """Saves what backward needs of a batch that has passed its lookup. The result is a `Gradient.batch`."""

    def weight_gradient(self, batch: Any, values: Tensor) -> Tensor:
        """Returns the gradient of a saved batch's per-sample weights, given `values`, that of the output."""

    def updater(self, programs: Sequence["Program | None"]) -> "Updater":
        """Returns the fused update of the tables that have a program."""

    def squares(self, gradients: Sequence[Gradient]) -> Tensor:
        """Returns the squared norm of each table's gradient, in float64."""

    def sums(self, gradients: Sequence[Gradient], tables: frozenset[int]) -> dict[int, tuple[Tensor, Tensor]]:
        """Returns each table's sparse gradient: its distinct rows in order, and their summed gradients."""


class Updater(Protocol):
    """A fused optimizer step over some tables."""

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
    """Allocates tensors that are writable outside inference mode. Without a back end, they are on the meta device."""
    with torch.inference_mode(False):
        if backend is None:
            return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes]
        return backend.allocate(shapes, on_host)


def resolved(device: torch.device | str | int) -> torch.device:
    """Returns `device` with its index filled in, so that it compares equal to those of tensors."""
    return torch.empty(0, device=device).device
