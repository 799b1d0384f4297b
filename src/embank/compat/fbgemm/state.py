"""Saving and loading for a module whose state is neither parameters nor buffers."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from embank.errors import CheckpointError, EmbankError


def check_description(described: Mapping[str, Tensor], given: Mapping[str, Any], prefix: str = "") -> None:
    """Refuses a state dict that disagrees with one of the buffers that only repeat the specs."""
    for key, buffer in described.items():
        if prefix + key in given and (theirs := given[prefix + key].tolist()) != (ours := buffer.tolist()):
            raise CheckpointError(f"the state dict is from other tables: {key} is {theirs}, not {ours}.")


class OwnStateDict(nn.Module):
    """A subclass defines the first four methods, whose keys are without the module's prefix."""

    def _description(self) -> dict[str, Tensor]:
        """FBGEMM's buffers that only repeat the specs."""
        raise NotImplementedError

    def _saved(self, keep_vars: bool) -> dict[str, Any]:
        """All the other entries."""
        raise NotImplementedError

    def _keys(self, given: Collection[str]) -> tuple[list[str], list[str]]:
        """The keys that a load needs, and further ones that it accepts."""
        raise NotImplementedError

    def _load(self, given: dict[str, Any], assign: bool) -> None:
        """Changes nothing unless all of it fits."""
        raise NotImplementedError

    def _leave_meta(self, assign: bool, device: Any) -> None:
        if not assign:
            raise CheckpointError("the tables are on the meta device: call to_empty(device=...), or pass assign=True.")
        self.to_empty(device=device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(
            {prefix + key: value for key, value in (self._description() | self._saved(keep_vars)).items()}
        )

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
        described, (needed, accepted) = self._description(), self._keys(given)
        missing_keys += [prefix + key for key in needed if key not in given]
        unexpected_keys += [prefix + key for key in sorted(given.keys() - {*described, *needed, *accepted})]
        try:
            check_description(described, given)
            self._load(given, local_metadata.get("assign_to_params_buffers", False))
        except EmbankError as error:
            error_msgs.append(f"{prefix[:-1]}: {error}" if prefix else str(error))
