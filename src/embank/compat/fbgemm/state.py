"""Saving and loading for a module whose state is neither parameters nor buffers."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from embank.errors import CheckpointError
from embank.modules.base import OwnStateDict, check_assigns


def check_description(described: Mapping[str, Tensor], given: Mapping[str, Any], prefix: str = "") -> None:
    """Refuses a state dict that disagrees with one of the buffers that only repeat the specs."""
    for key, buffer in described.items():
        if prefix + key in given and (theirs := given[prefix + key].tolist()) != (ours := buffer.tolist()):
            raise CheckpointError(f"the state dict is from other tables: {key} is {theirs}, not {ours}.")


class DescribedState(OwnStateDict):
    """A state dict with FBGEMM's buffers. A subclass defines the first four methods."""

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
        check_assigns(assign)
        self.to_empty(device=device)

    def _state(self, keep_vars: bool) -> dict[str, Any]:
        return self._description() | self._saved(keep_vars)

    def _state_keys(self, given: Collection[str]) -> tuple[Collection[str], Collection[str]]:
        needed, accepted = self._keys(given)
        return needed, [*self._description(), *accepted]

    def _load_state(self, given: dict[str, Any], prefix: str, assign: bool) -> None:
        check_description(self._description(), given)
        self._load(given, assign)
