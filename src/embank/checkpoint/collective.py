"""Saving from many ranks, and loading into DTensors, through torch.distributed.checkpoint.

It only plans which rank moves what. The files are embank's own, so its pickled metadata is never written.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from embank._util.communicator import Communicator
from embank._util.files import explained
from embank.checkpoint.shards import ChunkedTensor, box_of
from embank.checkpoint.values import Encoder
from embank.errors import CheckpointError
from embank.formats import folder
from embank.formats.manifest import Checkpoint, FileEntry, StoreEntry, role_of
from embank.formats.tensor_file import FileTensor
from embank.tables.sharding import is_spread


def commit(
    path: Path,
    manifest: Checkpoint,
    encoders: Mapping[str, Encoder],
    add_stores: Callable[[Path], list[StoreEntry]],
    ranks: Communicator,
) -> None:
    """`folder.commit` for all ranks at once. The first one writes the manifest, once the others' files are on disk."""
    leads, writer = ranks.rank == 0, _Writer(path, encoders, ranks.rank)
    with contextlib.ExitStack() as stack:
        with ranks.together():
            if leads:
                stack.enter_context(folder.replacing(path, manifest["kind"]))
        tensors = {f"{role}/{name}": one for role, encoder in encoders.items() for name, one in encoder.tensors.items()}
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        try:
            metadata = dcp.save(tensors, storage_writer=writer, planner=planner, process_group=ranks.host)
        except dcp.CheckpointException as failure:
            rank, (error, _) = min(failure.failures.items())
            raise CheckpointError(f"cannot save to {path}, on rank {rank}: {error}") from error
        with explained(f"cannot save to {path}", CheckpointError):
            stores = add_stores(path)  # which is collective
        shards = [shards for encoder in encoders.values() for shards in encoder.shards]
        everyone = ranks.gather((writer.files, stores, manifest["extra"], shards))
        with ranks.together(), stack:  # so that no rank goes on before the old files are gone
            if leads:
                _join(manifest, everyone, shards, encoders, metadata)
                folder.seal(path, manifest)


def fill(pairs: Sequence[tuple[FileTensor | ChunkedTensor, Tensor]]) -> None:
    """Fills each live tensor, or this rank's part of it, from the saved chunks that overlap it."""
    chunks, layouts, targets = {}, dict[str, Any](), {}
    for number, (saved, live) in enumerate(pairs):
        key = str(number)
        chunks[key] = saved.chunks if isinstance(saved, ChunkedTensor) else {(0,) * len(saved.shape): saved}
        boxes = [dcp.ChunkStorageMetadata(torch.Size(at), torch.Size(one.shape)) for at, one in chunks[key].items()]
        layouts[key] = dcp.TensorStorageMetadata(TensorProperties(saved.dtype), torch.Size(saved.shape), boxes)
        targets[key] = live.detach()
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    planner.set_up_planner(targets, dcp.Metadata(layouts))
    for item in planner.create_local_plan().items:
        chunk = chunks[item.storage_index.fqn][tuple(item.storage_index.offset or ())]
        planner.resolve_tensor(item).copy_(box_of(chunk.read(), item.storage_offsets, item.lengths))


def _join(
    manifest: Checkpoint, everyone: list[Any], shards: list[list[Any]], encoders: Mapping[str, Encoder], metadata: Any
) -> None:
    """Completes the first rank's manifest in place."""
    files, stores, extras, others = zip(*everyone, strict=True)
    manifest["files"] = {role: entry for own in files for role, entry in own.items()}
    manifest["stores"], manifest["extras"] = [store for own in stores for store in own], list(extras[1:])
    for own, *rest in zip(shards, *others[1:], strict=True):
        own.extend(shard for one in rest for shard in one)
    for role, encoder in encoders.items():
        for name, chunks in encoder.chunks.items():
            boxes = metadata.state_dict_metadata[f"{role}/{name}"].chunks
            chunks.extend([list(box.offsets), _chunk_name(name, box.offsets)] for box in boxes if box.sizes.numel())


def _chunk_name(name: str, offsets: Any) -> str:
    return f"{name}@{list(offsets)}"


class _Writer(dcp.StorageWriter):
    """Writes one rank's tensors to a file for each role."""

    def __init__(self, path: Path, encoders: Mapping[str, Encoder], rank: int) -> None:
        self._path, self._encoders, self._rank = path, encoders, rank
        self.files: dict[str, FileEntry] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        tensors: dict[str, dict[str, Tensor]] = {role_of(role, self._rank): {} for role in self._encoders}
        for item in plan.items:
            (role, _, name), tensor = item.index.fqn.partition("/"), planner.resolve_data(item)
            assert isinstance(tensor, Tensor)
            if not is_spread(self._encoders[role].tensors[name]):
                tensors[role_of(role, self._rank)][name] = tensor
            elif tensor.numel():
                tensors[role_of(role, self._rank)][_chunk_name(name, item.index.offset)] = tensor
        self.files = folder.write_files(self._path, tensors)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(item.index, 0, None) for item in plan.items])
        return done

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def _nothing(self, *_: Any, **__: Any) -> None:
        """The folder is made ready, and the manifest written, around the save."""

    reset = set_up_storage_writer = finish = _nothing

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
