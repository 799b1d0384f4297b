"""An in-memory adapter as FBGEMM's flat buffers: its attributes and its state dict."""

import re
from typing import Any

import torch
from torch import Tensor

from embank.compat.fbgemm.buffers import PLACES, Split, as_one, description, saved_columns
from embank.compat.fbgemm.fused import PLACEHOLDER, Fused
from embank.compat.fbgemm.optimizers import State
from embank.errors import CheckpointError, UsageError
from embank.stores.entries import WEIGHT

_WEIGHTS = State("weights", WEIGHT)
_ATTRIBUTE = re.compile(r"(weights|momentum[12]|row_counter)_(dev|host|uvm|(?:physical_)?(?:offsets|placements))")
_PARTS = (*PLACES, "offsets", "placements")
# What else FBGEMM saves: its cache, which a load replaces, and its counters.
_PASSING = re.compile(r"(lxu_|cache_|total_cache_|uvm_cache_|local_uvm_cache_|table_wise_cache_|res_)\w+|iter")


class Flat(Fused):
    def __getattr__(self, name: str) -> Any:
        """`weights_host`, `momentum1_physical_offsets` and the like."""
        if (match := _ATTRIBUTE.fullmatch(name)) and name not in self._parameters and "_states" in vars(self):
            for state in (_WEIGHTS, *self._states):
                if state.prefix == match[1]:
                    return self._part(state, match[2])
        return super().__getattr__(name)

    def _part(self, state: State, part: str, may_copy: bool = False) -> Any:
        split = Split.of(self.bags._engine.rows.tables, state is _WEIGHTS, state.per_row)
        if part not in PLACES:
            values = getattr(split, part.removeprefix("physical_"))
            if part.startswith("physical_"):
                return values
            dtype = torch.int64 if part == "offsets" else torch.int32
            return torch.tensor([values[t] for t in self.feature_table_map], dtype=dtype, device=self.current_device)
        columns = self._columns(state.column)
        if not (members := split.members(columns, part)):
            return torch.empty(0, dtype=columns[0].dtype, device=self.current_device)
        if (flat := as_one(members)) is not None:
            return flat
        if not may_copy:
            raise UsageError(f"{state.prefix}_{part} is not in one piece: use the split_ methods, or state_dict()")
        return torch.cat([column.flatten().cpu() for column in members])

    def get_states(self, prefix: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The three buffers of `prefix`, and each table's placement and offset."""
        if prefix not in (prefixes := [state.prefix for state in (_WEIGHTS, *self._states)]):
            raise UsageError(f"this module has the states {prefixes}, and not {prefix!r}")
        dev, host, uvm = (getattr(self, f"{prefix}_{place}") for place in PLACES)
        placements = torch.tensor(getattr(self, f"{prefix}_physical_placements"), dtype=torch.int32)
        return dev, host, uvm, placements, torch.tensor(getattr(self, f"{prefix}_physical_offsets"))

    def get_all_states(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        return [self.get_states(state.prefix) for state in (_WEIGHTS, *self._states)]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._group()
        if not isinstance(buffer := getattr(self, state, None), Tensor):
            raise UsageError(f"this module has no buffer {state!r}")
        return buffer

    def _description(self, device: torch.device) -> dict[str, Tensor]:
        return description(self.bags._engine.rows.tables, self.feature_table_map, device)

    def _extras(self) -> dict[str, Tensor]:
        device = self.current_device
        extras = {
            PLACEHOLDER: torch.zeros(0, device=device),
            "bounds_check_warning": torch.zeros(1, dtype=torch.int64, device=device),
            "table_wise_cache_miss": torch.zeros(0, dtype=torch.int64, device=device),
            "lxu_cache_weights": torch.zeros(0, 0, device=device),
        }
        return extras | {"iter": self.iter} if len(self._states) > 1 else extras  # Adam and LAMB depend on it

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        own = self._description(self.current_device) | self._extras()
        for state in (_WEIGHTS, *self._states):
            own |= {f"{state.prefix}_{part}": self._part(state, part, may_copy=True) for part in _PARTS}
        if (weights := self._parameters.get("weights_dev")) is not None:
            own["weights_dev"] = weights if keep_vars else weights.detach()
        destination.update({prefix + key: value for key, value in own.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        keys = {state: [f"{state.prefix}_{part}" for part in _PARTS] for state in (_WEIGHTS, *self._states)}
        described, extras = self._description(torch.device("cpu")), self._extras()
        needed = [*(key for own in keys.values() for key in own), *extras.keys() & {"iter"}]
        missing_keys += [prefix + key for key in needed if key not in given]
        known = {*needed, *described, *extras}
        unexpected_keys += [prefix + key for key in given if key not in known and not _PASSING.fullmatch(key)]
        try:
            for key in described.keys() & given.keys():
                if (theirs := given[key].tolist()) != (ours := described[key].tolist()):
                    raise CheckpointError(f"it was saved from other tables: {key} is {theirs}, not {ours}.")
            states = [state for state, own in keys.items() if _is_saved(given, own)]
            self._load(given, states, local_metadata.get("assign_to_params_buffers", False))
        except CheckpointError as error:
            error_msgs.append(f"{prefix}{error}")

    def _load(self, given: dict[str, Any], states: list[State], assign: bool) -> None:
        """Nothing changes unless all of it fits."""
        saved = [saved_columns(given, one.prefix, self._columns(one.column), self.feature_table_map) for one in states]
        if saved and self.current_device.type == "meta":
            if not assign:
                raise CheckpointError("the tables are on the meta device: call to_empty(), or pass assign=True.")
            self.to_empty(device=given[f"{states[0].prefix}_offsets"].device)
        if saved:
            self._weights_changed()
        for state, sources in zip(states, saved, strict=True):
            for column, source in zip(self._columns(state.column), sources, strict=True):
                column.copy_(source)
        if "iter" in given and self.table_optimizer:
            self.set_optimizer_step(int(given["iter"]))


def _is_saved(given: dict[str, Any], keys: list[str]) -> bool:
    if 0 < (found := sum(key in given for key in keys)) < len(keys):
        raise CheckpointError(f"{', '.join(keys)} must be loaded together.")
    return found > 0
