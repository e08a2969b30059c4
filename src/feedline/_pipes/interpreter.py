"""Plain iteration of a pipe: the specification that every executor is tested against."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from feedline._pipes.base import Pipe
from feedline._pipes.graph import inputs_of, is_builtin, prepare, walk
from feedline._pipes.run import Run, Share, Terms
from feedline._pipes.sharding import check_points, split
from feedline._pipes.shuffling import Seeded
from feedline._random.owned import code_names
from feedline._random.seeds import derive, draw_seed


def start(pipe: Pipe[Any], own: Callable[[Any], Iterator[Any]] | None) -> Iterator[Any]:
    """Iterate a built-in pipe, or a user's pipe whose own `__iter__` is given."""
    terms = _foreign_share(pipe)
    if terms is not None:
        graph = prepare(pipe, builtin=own is None)
        check_points(graph)
        graph = split(graph, "lanes", terms.lane.of)
    elif own is not None:
        pipe.reset()
        return own(pipe)
    else:
        graph = prepare(pipe, plain=True, builtin=True)
        draws = any(node._draws for node in walk(graph))
        told = vars(pipe).pop("_foreign_epoch", None)
        terms = Terms(derive(*told) if told else draw_seed() if draws else 0)
    _spend_seeds(pipe, set())
    return graph._open(Run(terms), None).items


def _spend_seeds(pipe: Any, seen: set[int]) -> None:
    """A seed from `set_seed` lasts one pass, or every epoch would have the same order."""
    if isinstance(pipe, Seeded):
        pipe._seed = None
    if is_builtin(pipe) and id(pipe) not in seen:
        seen.add(id(pipe))
        for source in pipe.inputs:
            _spend_seeds(source, seen)


def _foreign_share(pipe: Pipe[Any]) -> Terms | None:
    """The terms of this worker, if another library's loader iterates this pipe in each."""
    info = get_worker_info()
    if info is None or getattr(info, "ours", False) or not _is_read_by(info.dataset, pipe):
        return None
    # A persistent worker keeps its seed, so its passes are counted.
    key, passes = vars(pipe).get("_worker_passes", (None, 0))
    passes = passes if key == os.getpid() else 0
    vars(pipe)["_worker_passes"] = os.getpid(), passes + 1
    share = Share(info.id, info.num_workers)
    seed, epoch = vars(pipe).get("_foreign_epoch", (info.seed - info.id, 0))
    return Terms(derive(seed, epoch + passes), lane=share, readers=share.of)


def _is_read_by(dataset: object, pipe: Pipe[Any], depth: int = 4) -> bool:
    """Whether it is the dataset, or wrapped in datasets that do not split by worker themselves."""
    if dataset is pipe:
        return True
    if not depth or isinstance(dataset, Pipe) or not isinstance(dataset, IterableDataset):
        return False
    return not mentions(dataset, {"get_worker_info"}) and any(
        _is_read_by(held, pipe, depth - 1) for held in inputs_of(dataset, IterableDataset)
    )


def mentions(value: object, names: set[str]) -> bool:
    """Whether a method of the object uses one of these names."""
    members = (member for base in type(value).__mro__ for member in vars(base).values())
    codes = (getattr(getattr(m, "__wrapped__", m), "__code__", None) for m in members)
    return any(code is not None and not names.isdisjoint(code_names(code)) for code in codes)


Pipe._start = start
