"""The files of torch.distributed.checkpoint, written and read without its collectives.

A `.distcp` file is a run of `torch.save` archives, one for each chunk of a tensor and each other
value. `.metadata` is a pickled index of them, whose entries are torch's private `_StorageInfo`.
A rank's `Capture.local` follows its archives, where torch does not look.

torch's `FileSystemWriter` would not avoid that class: it returns one for each item, and those would
have to reach rank 0 in the receipts. Nor does it checksum what it writes, so every file would have
to be read back.
"""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from trimtab.checkpoint import files
from trimtab.checkpoint.files import Digest
from trimtab.checkpoint.folder import CheckpointError
from trimtab.state.capture import HOLE, Boxes, Skeleton, Slice, TreePath, dotted, map_leaves


class DcpItem(NamedTuple):
    """One archive in a `.distcp` file."""

    name: str
    file: str
    position: int
    length: int
    offset: tuple[int, ...] | None = None  # for a chunk of a tensor
    shape: tuple[int, ...] = ()


def write_data(
    path: Path, boxes: Boxes, skeleton: Skeleton | None, local: Mapping[str, bytes]
) -> tuple[list[DcpItem], dict[str, tuple[str, int, int]], Digest]:
    """Write one rank's file, and return its items, the places of `local`, and its digest.

    Rank 0 passes the skeleton, and so writes all that is no tensor.
    """
    items, places = [], {}
    with files.create(path) as sink:
        for name, piece in boxes:
            place = sink.save(piece.tensor)
            items.append(DcpItem(name, path.name, *place, piece.offset, tuple(piece.tensor.shape)))
        for name, (_, value) in (_flatten(skeleton) if skeleton else {}).items():
            if value is not HOLE:
                items.append(DcpItem(name, path.name, *sink.save(value)))
        for name, data in local.items():
            places[name] = path.name, sink.digest.size, len(data)
            sink.write(data)
    return items, places, sink.digest


def encode_metadata(skeleton: Skeleton, items: Iterable[DcpItem]) -> bytes:
    """Return the contents of `.metadata`. Raise unless the items cover every tensor."""
    by_name: dict[str, dict[tuple[int, ...] | None, DcpItem]] = {}
    for item in items:  # of replicas of one shard, the first is taken
        offset = None if item.offset is None else tuple(item.offset)
        by_name.setdefault(item.name, {}).setdefault(offset, item)

    metadata = Metadata({}, planner_data={}, storage_data={})
    for name, (path, value) in _flatten(skeleton).items():
        source = skeleton.ties.get(name, name)
        found = by_name.get(source, {})
        metadata.planner_data[name] = path
        for offset, item in found.items():
            place = _StorageInfo(item.file, item.position, item.length)
            metadata.storage_data[MetadataIndex(name, offset)] = place
        if value is not HOLE:
            metadata.state_dict_metadata[name] = BytesStorageMetadata()
            continue
        spec = skeleton.specs[source]
        chunks = [
            ChunkStorageMetadata(torch.Size(offset or ()), torch.Size(item.shape))
            for offset, item in found.items()
        ]
        if sum(chunk.sizes.numel() for chunk in chunks) != math.prod(spec.shape):
            raise CheckpointError(f"the ranks' slices do not add up to {name}")
        metadata.state_dict_metadata[name] = TensorStorageMetadata(
            TensorProperties(spec.dtype), torch.Size(spec.shape), chunks
        )
    return pickle.dumps(metadata)


def read_into(folder: Path, slices: Mapping[str, Slice]) -> None:
    """Fill each slice from the chunks that overlap it, however they were cut."""
    metadata = FileSystemReader(folder).read_metadata()
    for name, piece in slices.items():
        stored = metadata.state_dict_metadata[name]
        assert isinstance(stored, TensorStorageMetadata)
        boxes = list(piece.boxes())
        for chunk in stored.chunks:
            bounds = chunk.offsets, chunk.sizes
            if overlaps := [(box, *each) for box in boxes if (each := box.overlap(*bounds))]:
                place = metadata.storage_data[MetadataIndex(name, chunk.offsets)]
                data = read_range(folder / place.relative_path, place.offset, place.length)
                tensor = torch.load(io.BytesIO(data), weights_only=True)
                for box, in_box, in_chunk in overlaps:
                    box.tensor[in_box].copy_(tensor[in_chunk])


def read_range(path: Path, position: int, length: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(position)
        return stream.read(length)


def _flatten(skeleton: Skeleton) -> dict[str, tuple[TreePath, Any]]:
    leaves: dict[str, tuple[TreePath, Any]] = {}

    def note(path: TreePath, leaf: Any) -> None:
        if leaf is HOLE or dotted(path) not in leaves:
            leaves[dotted(path)] = path, leaf

    map_leaves(note, skeleton.tree)
    return leaves
