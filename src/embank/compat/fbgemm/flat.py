"""An in-memory adapter as FBGEMM's flat buffers: its attributes and its state dict."""

import re
from collections.abc import Collection
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from embank.compat.fbgemm.buffers import PLACES, BufferLayout, as_one, cached_rows, description, saved_columns
from embank.compat.fbgemm.fused import PLACEHOLDER, Fused
from embank.compat.fbgemm.optimizers import State
from embank.compat.fbgemm.state import DescribedState
from embank.compat.fbgemm.views import Joined, StoredTensor, in_memory, spans
from embank.errors import CheckpointError, UsageError
from embank.stores.metadata import WEIGHT

_WEIGHTS = State("weights", WEIGHT)
_ATTRIBUTE = re.compile(r"(weights|momentum[12]|row_counter)_(dev|host|uvm|(?:physical_)?(?:offsets|placements))")
_PARTS = (*PLACES, "offsets", "placements")
# What else FBGEMM saves: its cache and its counters.
_PASSING = re.compile(r"(lxu_|cache_|total_cache_|uvm_cache_|local_uvm_cache_|table_wise_cache_|res_)\w+|iter")

_latest_views = WeakValueDictionary[tuple[int, str], Tensor]()  # by a module's id and a buffer's name


class Flat(Fused, DescribedState):
    """FBGEMM keeps the weights, and each piece of state, in five parts: three buffers, offsets and placements."""

    def __getattr__(self, name: str) -> Any:
        """`weights_host`, `momentum1_physical_offsets` and the like."""
        if "_states" in vars(self) and name not in self._parameters and (match := _ATTRIBUTE.fullmatch(name)):
            for state in self._all_states():
                if state.prefix == match[1]:
                    part = self._part(state, match[2])
                    if match[2] in PLACES:
                        _latest_views[id(self), name] = part
                    return part
        if name in ("hash_size_cumsum", "rows_per_table"):
            return self._description()[name].to(self.current_device)
        # torch.distributed.checkpoint looks each key of a state dict up as an attribute.
        if name in (PLACEHOLDER, "table_wise_cache_miss", "lxu_cache_weights") and name not in self._parameters:
            return self._extras()[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_parameters", ()) or not _ATTRIBUTE.fullmatch(name):
            super().__setattr__(name, value)
        elif value is not _latest_views.get((id(self), name), ...):  # `+=` assigns the view that it has changed
            raise UsageError(f"{name} is a view of the tables, and cannot be replaced: use {name}.copy_(...)")

    def _all_states(self) -> tuple[State, ...]:
        return _WEIGHTS, *self._states

    def _part(self, state: State, part: str) -> Any:
        """FBGEMM's attribute `<state.prefix>_<part>`. A physical part is by table, and the others by feature."""
        layout = BufferLayout.of(self.bags.specs, state is _WEIGHTS, state.per_row)
        if part not in PLACES:
            values = getattr(layout, part.removeprefix("physical_"))
            if part.startswith("physical_"):
                return values
            dtype = torch.int64 if part == "offsets" else torch.int32
            return torch.tensor([values[t] for t in self.feature_table_map], dtype=dtype, device=self.current_device)
        columns = self._columns(state.column)
        if not (members := layout.members(columns, part)):
            return torch.empty(0, dtype=columns[0].dtype, device=self.current_device)
        if (flat := as_one(members)) is not None:
            return self._hand_out(flat)
        return StoredTensor(Joined([self._hand_out(member) for member in members]))

    def get_states(self, prefix: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The three buffers of `prefix`, and each table's placement and offset."""
        if prefix not in (prefixes := [state.prefix for state in self._all_states()]):
            raise UsageError(f"this module has the states {prefixes}, and not {prefix!r}")
        dev, host, uvm = (getattr(self, f"{prefix}_{place}") for place in PLACES)
        placements = torch.tensor(getattr(self, f"{prefix}_physical_placements"), dtype=torch.int32)
        return dev, host, uvm, placements, torch.tensor(getattr(self, f"{prefix}_physical_offsets"))

    def get_all_states(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        return [self.get_states(state.prefix) for state in self._all_states()]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._group()
        if not isinstance(buffer := getattr(self, state, None), Tensor):
            raise UsageError(f"this module has no buffer {state!r}")
        return buffer

    def _description(self) -> dict[str, Tensor]:
        return description(self.bags.tables, self.feature_table_map)

    def _extras(self) -> dict[str, Tensor]:
        """The rest of FBGEMM's state dict. Only `iter` has a meaning here."""
        device = self.current_device
        extras = {
            PLACEHOLDER: torch.zeros(0, device=device),
            "bounds_check_warning": torch.zeros(1, dtype=torch.int64, device=device),
            "table_wise_cache_miss": torch.zeros(0, dtype=torch.int64, device=device),
            "lxu_cache_weights": torch.zeros(0, 0, device=device),
        }
        return extras | {"iter": self.iter} if len(self._states) > 1 else extras  # Adam and LAMB depend on it

    def _saved(self, keep_vars: bool) -> dict[str, Any]:
        own = self._extras()
        for state in self._all_states():
            own |= {f"{state.prefix}_{part}": in_memory(self._part(state, part)) for part in _PARTS}
        if self.table_optimizer is None and own["weights_dev"].numel():
            own["weights_dev"] = self.weights_dev if keep_vars else self.weights_dev.detach()
        return own

    def _keys(self, given: Collection[str]) -> tuple[list[str], list[str]]:
        needed, extras = [key for state in self._all_states() for key in _keys_of(state)], self._extras()
        return [*needed, *extras.keys() & {"iter"}], [*extras, *filter(_PASSING.fullmatch, given)]

    def _load(self, given: dict[str, Any], assign: bool) -> None:
        states = [state for state in self._all_states() if _is_saved(given, _keys_of(state))]
        saved = [saved_columns(given, one.prefix, self._columns(one.column), self.feature_table_map) for one in states]
        tables = self.bags.specs
        cached = cached_rows(given, tables, self.feature_table_map) if _WEIGHTS in states else {}
        if saved:
            if self.current_device.type == "meta":
                self._leave_meta(assign, given[f"{states[0].prefix}_offsets"].device)
            self._will_replace_weights()
        for state, sources in zip(states, saved, strict=True):
            for column, source in zip(self._columns(state.column), sources, strict=True):
                for span in spans(column):
                    column[span] = source[span]
        for table, (ids, rows) in cached.items():
            self.bags.write(tables[table].name, ids, rows)
        if "iter" in given and self.table_optimizer:
            self.set_optimizer_step(int(given["iter"]))


def _keys_of(state: State) -> list[str]:
    return [f"{state.prefix}_{part}" for part in _PARTS]


def _is_saved(given: dict[str, Any], keys: list[str]) -> bool:
    if 0 < (found := sum(key in given for key in keys)) < len(keys):
        raise CheckpointError(f"{', '.join(keys)} must be loaded together.")
    return found > 0
