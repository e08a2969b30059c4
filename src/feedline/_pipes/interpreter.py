"""Plain iteration of a pipe: the specification that every executor is tested against."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from feedline._pipes.base import Pipe
from feedline._pipes.foreign import foreign_terms
from feedline._pipes.graph import is_builtin, prepare, walk
from feedline._pipes.run import Run, Terms
from feedline._pipes.sharding import check_points, split
from feedline._pipes.shuffling import Seeded
from feedline._random.seeds import derive, draw_seed


def start(pipe: Pipe[Any], own: Callable[[Any], Iterator[Any]] | None) -> Iterator[Any]:
    """Iterate a built-in pipe, or a user's pipe whose own `__iter__` is given."""
    terms = foreign_terms(pipe)
    if terms is not None:
        graph = prepare(pipe, builtin=own is None)
        check_points(graph)
        graph = split(graph, "ranks", terms.rank.of) if terms.rank.of > 1 else graph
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


Pipe._start = start
