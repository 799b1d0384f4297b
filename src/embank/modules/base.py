"""An engine as an `nn.Module`: its handles, its place in the graph, its moves and its state dict."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from embank.engine.columns import load_column
from embank.engine.engine import Engine
from embank.engine.schema import Form
from embank.errors import ConfigError, UsageError
from embank.modules import autograd, dense_optimizers, export, map_state, operators
from embank.modules.lookup import LookupModule, escape
from embank.modules.registry import register
from embank.table import DTYPES


class _Keys:
    """Has every attribute. torch's `get_model_state_dict` follows each key of a state dict as a path of them."""

    def __getattr__(self, name: str) -> Self:
        if name == "_fqn_modifiers":
            raise AttributeError(name)
        return self


class TableModule(LookupModule):
    """The base of the modules that train. `engine` is their `reader`, and is likewise not for users."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        self._connect()

    def _connect(self) -> None:
        self.reader, self._key = self.engine, register(self.engine)
        for table, handle in zip(self.engine.rows.tables, self.engine.handles, strict=True):
            self._parameters[f"{escape(table.name)}_handle"] = handle
        self._handle_version = self.engine.handles[0]._version
        dense_optimizers.watch()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect()

    def _look_up(self, form: Form, *arrays: Any) -> Tensor:
        engine = self.engine
        if not torch.compiler.is_compiling():
            if engine.handles[0]._version != self._handle_version:
                self._warn_of_write()
            return autograd.lookup(engine, self.training, form, *arrays)
        if torch.compiler._is_exporting_flag:  # torch 2.11 traces is_exporting() as always true
            if engine.rows.storage:
                raise UsageError("an exported program holds its rows, so tables with a storage= cannot be exported")
            if engine.rows.maps:
                raise UsageError("tables with ids= cannot be exported as they are: use embank.quantize")
            return export.lookup(engine, form, *arrays)
        return operators.lookup(engine, self._key, self.training, form, *arrays)

    def _warn_of_write(self) -> None:
        self._handle_version = self.engine.handles[0]._version
        if nn.parallel.DistributedDataParallel._active_ddp_module is None:  # its broadcast writes to handles too
            warnings.warn(
                "a table's handle in parameters() was written to, as nn.init and AveragedModel do. That changes no "
                "row: use Table(init=...), write(), or the tensors in state_dict()",
                stacklevel=2,
            )

    def extra_repr(self) -> str:
        return "\n".join(
            f"{t.name}: {t.rows} x {t.dim}, {t.dtype}, {t.poolings}" + f", {t.ids}" * bool(t.ids) for t in self.tables
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # What `fn` does to small tensors shows what it asks for. It must not move the real ones behind the kernels.
        dtypes = {self.engine.output_dtype, *(table.dtype for table in self.tables)}
        was_meta = self.device.type == "meta"
        results = {dtype: fn(torch.empty(1, dtype=dtype, device=self.device)) for dtype in dtypes}
        example = results[self.engine.output_dtype]
        if example.dtype not in DTYPES:
            raise ConfigError(f"tables can be float32, float16 or bfloat16, not {example.dtype}")
        if example.is_cpu and example.is_shared():
            raise UsageError("tables cannot be moved to shared memory. Forked processes can read them as they are")
        if example.device != self.device or any(result.dtype != dtype for dtype, result in results.items()):
            changes = {dtype: result.dtype for dtype, result in results.items()}
            self.engine.move(example.device, changes, keep_values=not was_meta)
            self._connect()
        return self

    def state_keys(self, prefix: str = "") -> list[str]:
        """The key of each table's weights in a state dict."""
        return [f"{prefix}{escape(table.name)}.weight" for table in self.tables]

    def _fqn_modifiers(self) -> dict[str, str]:
        return {escape(table.name): "_keys" for table in self.tables}

    _keys = _Keys()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.engine.settle()
        for index, key in enumerate(self.state_keys(prefix)):
            destination[key] = self.engine.rows.weight(index)
            destination.update(map_state.state_of(self.engine.rows.maps.get(index), key.removesuffix("weight")))

    def _own_state(self, state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
        """What this process's tables are to take from a state dict."""
        return state_dict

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
        try:
            state_dict = self._own_state(state_dict, prefix)
        except ValueError as error:
            error_msgs.append(f"{error}.")
            return
        keys = {key: index for index, key in enumerate(self.state_keys(prefix))}
        prefixes, maps = [key.removesuffix("weight") for key in keys], self.engine.rows.maps
        own = keys | {key: n for n, one in maps.items() for key in map_state.state_of(one, prefixes[n])}
        missing_keys += [key for key in own if key not in state_dict]
        others = {key: value for key, value in state_dict.items() if key.startswith(prefix) and key not in keys}
        unexpected_keys += [key for key in others if key not in own]
        saved_maps = [map_state.found_in(others, one) for one in prefixes]
        found = {key: state_dict[key] for key in keys if key in state_dict}
        errors = []
        for key, value in found.items():
            table, shape = self.engine.rows.tables[keys[key]], tuple(getattr(value, "shape", ()))
            if shape != (table.rows, table.dim):
                errors.append(f"size mismatch for {key}: the table is {table.rows} x {table.dim}, and got {shape}.")
        for key, index in keys.items():
            if problem := map_state.misfit(maps.get(index), saved_maps[index], key in found):
                errors.append(f"table {self.tables[index].name!r}: {problem}.")
        if found and self.device.type == "meta" and not errors:
            if local_metadata.get("assign_to_params_buffers"):
                dtypes = {self.tables[keys[key]].dtype: value.dtype for key, value in found.items()}
                device = next(iter(found.values())).device
                self._apply(lambda tensor: torch.empty_like(tensor, dtype=dtypes.get(tensor.dtype), device=device))
            else:
                errors.append("the tables are on the meta device: call to_empty(device=...), or pass assign=True.")
        error_msgs += errors
        if not errors:
            self.engine.rows.will_change(keys[key] for key in found)
            for key, value in found.items():
                load_column(self.engine.rows.weight(keys[key]), value)
                for state in saved_maps[keys[key]].values():
                    with self.engine.lock:
                        self.engine.pending.drop(frozenset([keys[key]]))  # it is for the rows' old owners
                        self.engine.rows.maps[keys[key]].load(state)


def engines_of(model: nn.Module) -> dict[str, Engine]:
    """The engine of every embank module in `model`, by the module's path."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"expected the model itself, an nn.Module, not {type(model).__name__}")
    return {path: module.engine for path, module in model.named_modules() if isinstance(module, TableModule)}


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """`model.parameters()` without the tables' handles."""
    handles = {id(handle) for engine in engines_of(model).values() for handle in engine.handles}
    return [parameter for parameter in model.parameters() if id(parameter) not in handles]
