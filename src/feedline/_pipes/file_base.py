"""The shapes that file operators come in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from feedline._pipes.cursor import Progress
from feedline._pipes.operator import Operator, Stateless
from feedline._pipes.run import Run


class Declaring(Operator):
    """An operator whose `len` is what its `length` argument declares. Loaders do not rely on it."""

    length = -1

    def _length(self, run: Run) -> int | None:
        return self.length if run.terms.declared and self.length >= 0 else super()._length(run)

    def __len__(self) -> int:
        if self.length < 0:
            raise TypeError(f"{type(self).__name__} instance doesn't have valid length")
        return self.length


class Converting(Stateless):
    """One output for each item."""

    def __len__(self) -> int:
        return len(self.datapipe)  # Which may be a declared one.

    def _convert(self, item: Any) -> Any:
        raise NotImplementedError

    def _apply(self, items: Iterator[Any], run: Run) -> Iterator[Any]:
        return run.each(self, self._convert, items)


class Unpacking(Declaring, Stateless):
    """Any number of outputs for each file."""

    _one_to_one, _expands = False, True

    def _unpack(self, item: Any) -> Iterable[Any]:
        raise NotImplementedError

    def _apply(self, items: Iterator[Any], run: Run) -> Iterator[Any]:
        return run.expand(self, self._unpack, items)


class Naming(Declaring):
    """Many paths for each item.

    It is not `Stateless`, because then everything that follows from one folder would be one task
    for one worker, and the share of one rank.
    """

    _holds_items = True

    def _names(self, item: Any) -> Iterable[str]:
        raise NotImplementedError

    def _stream(self, at: Progress, run: Run, *inputs: Iterator[Any]) -> Iterator[Any]:
        for item in inputs[0]:
            yield from run.expand(self, self._names, [item])
            at.mark()


class Joining(Operator):
    """One output for each run of adjacent `(path, value)` items."""

    _holds_items = True

    def _group_of(self, path: str, value: Any) -> Any:
        """What the items of a run have in common, or None to leave the item out."""
        raise NotImplementedError

    def _ends_run(self, value: Any) -> bool:
        return False

    def _join(self, items: list[tuple[str, Any]]) -> Any:
        raise NotImplementedError

    def _stream(self, at: Progress, run: Run, *inputs: Iterator[Any]) -> Iterator[Any]:
        held: list[tuple[str, Any]] = []
        current = None
        before = at.here()
        for path, value in inputs[0]:
            group = self._group_of(path, value)
            if held and (self._ends_run(value) or group not in (None, current)):
                yield from self._joined(held, run)
                held = []
                at.mark(before)
            if group is not None:
                held.append((path, value))
                current = group
            before = at.here()
        if held:
            yield from self._joined(held, run)

    def _joined(self, held: list[tuple[str, Any]], run: Run) -> Iterator[Any]:
        return run.expand(self, lambda _: [self._join(held)], [held[0][0]])
