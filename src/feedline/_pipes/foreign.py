"""Pipes under another library's loader, or inside one of torch's own DataPipes."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info

from feedline._pipes.base import Pipe
from feedline._pipes.graph import inputs_of, prepare, walk
from feedline._pipes.run import Share, Terms, world
from feedline._pipes.sharding import scope
from feedline._random.owned import code_names
from feedline._random.seeds import derive


def foreign_terms(pipe: Pipe[Any]) -> Terms | None:
    """The terms of this worker and rank, if another library's loader iterates this pipe in each."""
    info, rank = get_worker_info(), _rank()
    if getattr(info, "ours", False) or (info is None and rank.of == 1):
        return None
    dataset = _fetched() if info is None else info.dataset
    if (readers := _readers(dataset, pipe)) is None:
        return None
    if any(map(is_torch_filter, readers)):
        check_unmixed(dataset)
        return None
    if any(mentions(one, {"get_worker_info"}) for one in readers):  # It splits the pipe itself.
        return None
    told = vars(pipe).get("_foreign_epoch")
    # A framework that sets the epoch also splits the ranks.
    rank = Share() if told else _split_ranks(pipe, rank)
    if info is None:
        return Terms(rank=rank) if rank.of > 1 else None
    # A persistent worker keeps its seed, so its passes are counted.
    key, passes = vars(pipe).get("_worker_passes", (None, 0))
    passes = passes if key == os.getpid() else 0
    vars(pipe)["_worker_passes"] = os.getpid(), passes + 1
    share = Share(info.id, info.num_workers)
    seed, epoch = told or (info.seed - info.id, 0)
    return Terms(derive(seed, epoch + passes), rank=rank, lane=share, readers=share.of)


def check_unmixed(dataset: Any) -> None:
    """Refuse torch's DataPipes around pipes of ours that they would have to seed or split."""
    theirs = [one for one in _datasets(dataset) if isinstance(one, IterDataPipe)]
    filtered = any(map(is_torch_filter, theirs))
    for outer in theirs:
        nodes = (node for inner in inputs_of(outer) for node in walk(prepare(inner)))
        needy = (node for node in nodes if scope(node) or (filtered and node._draws))
        if step := next(needy, None):
            raise TypeError(
                f"{type(outer).__name__} is one of torch's DataPipes and reads a feedline pipe, "
                f"whose {step._label} it cannot coordinate, so samples would be repeated and lost. "
                "Import IterDataPipe and functional_datapipe from feedline instead of torch."
            )


def is_torch_filter(pipe: Any) -> bool:
    return isinstance(pipe, IterDataPipe) and hasattr(type(pipe), "apply_sharding")


def mentions(value: object, names: set[str]) -> bool:
    """Whether a method of the object uses one of these names."""
    members = (member for base in type(value).__mro__ for member in vars(base).values())
    codes = (getattr(getattr(m, "__wrapped__", m), "__code__", None) for m in members)
    return any(code is not None and not names.isdisjoint(code_names(code)) for code in codes)


def _rank() -> Share:
    if get_worker_info() is None or multiprocessing.get_start_method(allow_none=True) == "fork":
        return world()
    # A worker that was not forked has only the launcher's word for it.
    return Share(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


def _fetched() -> Any:
    """The dataset of torch's loader, if that is the caller."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.utils.data._utils.fetch":
        frame = frame.f_back
    return frame and frame.f_locals["self"].dataset


def _split_ranks(pipe: Pipe[Any], rank: Share) -> Share:
    """As for torch's own pipes, a `sharding_filter` splits the ranks, unless the program has."""
    nodes = list(walk(prepare(pipe))) if rank.of > 1 else []
    points = [node for node in nodes if "ranks" in scope(node)]
    if not points or any(getattr(point, "groups", None) for point in points):
        return Share()
    if any(node._draws for node in nodes):
        raise RuntimeError(
            f"This pipe shuffles and is split over {rank.of} ranks, but torch's DataLoader gives "
            "the ranks no common seed, so their shares would overlap. Use feedline.DataLoader."
        )
    return rank


def _readers(dataset: object, pipe: Pipe[Any], depth: int = 16) -> list[Any] | None:
    """The datasets between a loader and this pipe. None if the loader does not read it."""
    if dataset is pipe:
        return []
    if depth and isinstance(dataset, IterableDataset) and not isinstance(dataset, Pipe):
        for held in inputs_of(dataset, IterableDataset):
            if (inner := _readers(held, pipe, depth - 1)) is not None:
                return [dataset, *inner]
    return None


def _datasets(dataset: Any, depth: int = 16) -> Iterator[Any]:
    if depth and isinstance(dataset, IterableDataset) and not isinstance(dataset, Pipe):
        yield dataset
        for held in inputs_of(dataset, IterableDataset):
            yield from _datasets(held, depth - 1)
