"""A quantized reader as an `nn.Module`: its place in a graph, its moves and its state dict."""

import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from embank.engine.schema import Form
from embank.errors import ConfigError, EmbankError, UsageError
from embank.modules.lookup import LookupModule, check_output_dtype
from embank.modules.registry import register
from embank.serving import operators
from embank.serving.placing import blank_like
from embank.serving.reader import QuantizedReader
from embank.serving.rows import QuantizedRows
from embank.serving.table import QuantizedTable


class ServingModule(LookupModule):
    """A lookup reads `reader` once, so another with the same features can replace it at any time.

    Hold `reader_lock` to replace it or to write through it, so that no write goes to a reader that is leaving.
    """

    reader: QuantizedReader
    _maps_change = False

    def __init__(self, reader: QuantizedReader) -> None:
        super().__init__()
        self.reader = reader
        self._connect()

    def _connect(self) -> None:
        self._key, self.reader_lock = register(self), threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_key", "reader_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect()

    def _look_up(self, form: Form, *arrays: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return operators.lookup(self.reader, self._key, self._maps_change, form, *arrays)
        return self.reader.look_up(form, *arrays)

    def use_reader(self, reader: QuantizedReader) -> None:
        """Sends all lookups to `reader` from now on, and waits for those under way. Hold `reader_lock`."""
        old, self.reader = self.reader, reader
        old.retire(reader)

    def extra_repr(self) -> str:
        return "\n".join(
            f"{t.table.name}: {len(t.rows)}{'' if t.remap is None else f' of {t.table.rows}'} x {t.table.dim}, "
            f"{t.precision}, {t.table.poolings}{f', {t.kind}' if t.table.ids else ''}"
            f"{'' if isinstance(t.rows, Tensor) else ', offloaded'}"
            for t in self.reader.rows.stored
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # What `fn` does to a small tensor shows what it asks for. A new dtype is the output's: rows keep theirs.
        with self.reader_lock:
            reader = self.reader
            example = fn(torch.empty(1, dtype=reader.output_dtype, device=self.device))
            check_output_dtype(example.dtype)
            if example.is_cpu and example.is_shared():
                raise UsageError("tables cannot be moved to shared memory. Processes that open one folder share it")
            settings, device = reader.settings._replace(output_dtype=example.dtype), example.device
            if device == self.device:
                if settings != reader.settings:
                    self.reader = QuantizedReader(reader.rows, settings, reader.lock)
            elif self.device.type == "meta":
                blank = QuantizedRows(blank_like(reader.rows.stored, device), reader.rows.offloading)
                self.use_reader(QuantizedReader(blank, settings))
            else:
                reader.settle()
                moved = reader.placed(reader.rows.stored, device)
                self.use_reader(QuantizedReader(moved.rows, settings))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for stored in self.reader.rows.views():
            destination.update({prefix + key: tensor for key, tensor in stored.tensors.items()})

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
        with self.reader_lock:
            stored = self.reader.rows.stored
            own = {prefix + key: tensor for one in stored for key, tensor in one.tensors.items()}
            missing_keys += [key for key in own if key not in state_dict]
            unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in own]
            if not own.keys() & state_dict.keys():
                return
            try:
                given = [_loaded(one, state_dict, prefix) for one in stored]
                self._load(given, local_metadata.get("assign_to_params_buffers", False))
            except EmbankError as error:
                error_msgs.append(str(error))

    def _load(self, given: list[QuantizedTable], assign: bool) -> None:
        """New memory takes the place of the old, so tables may be pruned anew, and lookups never see a mixture."""
        reader, device = self.reader, self.device
        if device.type == "meta":
            if not assign:
                raise UsageError("the tables are on the meta device: call to_empty(device=...), or pass assign=True.")
            device = given[0].rows.device
        for new, old in zip(given, reader.rows.stored, strict=True):
            if new is not old:
                new.check()
        self.use_reader(reader.placed(given, device))


def _loaded(stored: QuantizedTable, state_dict: dict[str, Any], prefix: str) -> QuantizedTable:
    """The table as `state_dict` has it. If it does not, the table stays as it is."""
    keys = [prefix + key for key in stored.tensors]
    found = [state_dict[key] for key in keys if key in state_dict]
    if found and len(found) < len(keys):
        raise ConfigError(f"{' and '.join(keys)} must be loaded together.")
    return stored.over(found) if found else stored
