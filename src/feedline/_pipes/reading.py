"""Reading users' own iterables: generators, datasets, samplers and pipe subclasses."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from operator import length_hint
from time import perf_counter
from typing import Any

from feedline._pipes.cursor import Cursor, Foreign, State, resumed
from feedline._pipes.hugging_face import Replayed, is_streaming, stand_in
from feedline._pipes.run import Run, blame
from feedline._random import globals as global_generators
from feedline._random.globals import Difference, Globals


def is_stateful(value: object) -> bool:
    """Whether it has both `state_dict` and `load_state_dict`."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def saved(value: Any) -> Foreign | None:
    return Foreign(copy.deepcopy(value.state_dict())) if is_stateful(value) else None


def restore(value: Any, state: Foreign | None) -> None:
    if state is not None:
        value.load_state_dict(copy.deepcopy(state.value))


def raising(error: BaseException) -> Iterator[Any]:
    """Within `chain`, this raises in its turn and lets the iteration go on afterwards."""
    raise error
    yield


class Private:
    """A stream's own state of the global generators, which is in place only while it is read."""

    def __init__(self, states: Globals) -> None:
        self.states = self.origin = states

    @classmethod
    def seeded(cls, seed: Callable[[], object]) -> Private:
        outer = global_generators.take()
        try:
            seed()
            return cls(global_generators.take())
        finally:
            global_generators.put(outer)

    def __enter__(self) -> None:
        self._outer = global_generators.take()
        global_generators.put(self.states)

    def __exit__(self, *_: object) -> None:
        self.states = global_generators.take()
        global_generators.put(self._outer)

    def save(self) -> State:
        return Difference(self.states, self.origin)

    def load(self, state: State) -> None:
        self.states = global_generators.overlay(self.origin, state)


class Reading(Cursor):
    """Reads an iterable in units, and takes a snapshot after each if it offers a `state_dict`.

    The state is the last snapshot, its position and the number of items since. Without
    snapshots, that means a replay from the start.
    """

    def __init__(
        self,
        source: Any,
        run: Run,
        state: State,
        *,
        label: str,
        unit: Callable[[int], int],
        start: Callable[[], Iterator[Any]] | None = None,
        generators: Private | None = None,
        setting: AbstractContextManager[Any] | None = None,
        inputs: Sequence[Cursor] = (),
        quiet: bool = False,
    ) -> None:
        self.inputs, self._quiet = inputs, quiet
        self._source, self._run, self._label, self._unit = source, run, label, unit
        self._start = start or (lambda: iter(source))
        if is_streaming(source):
            self._source = stand_in(source, self._start)
            self._start = self._source.__iter__
        self._generators, self._setting = generators, setting or nullcontext()
        self._snapshot, self._snapshot_at, self._position = resumed(state, None, 0, 0)
        self._next: tuple[State, int] | None = None
        self._iterator: Iterator[Any] | None = None
        self._unread: Iterator[Any] = iter(())
        self.items = chain.from_iterable(self._units())

    def state(self) -> State:
        left = length_hint(self._unread)
        if self._next and not left:
            return (*self._next, self._position)
        return self._snapshot, self._snapshot_at, self._position - left

    def close(self) -> None:
        # An iterator that the user made may be wanted again; our own reference is enough to drop.
        self._iterator = None
        self.items = iter(())
        super().close()

    def _units(self) -> Iterator[Iterator[Any]]:
        read, resume_at = self._snapshot_at, self._position
        while True:
            size = self._unit(read)
            items, snapshot, error = self._read(size, read)
            if self._next:
                self._snapshot, self._snapshot_at = self._next
            first, read = read, read + len(items)
            self._next = (snapshot, read) if snapshot else None
            if read > resume_at:
                self._position = read
                self._unread = iter(items[resume_at - first :] if resume_at > first else items)
                yield self._unread
            if error is not None:
                yield raising(error)
            elif len(items) < size:
                return

    def _read(self, size: int, position: int) -> tuple[list[Any], State, Exception | None]:
        items: list[Any] = []
        host, generators = self._run.host, self._generators
        snapshot: State = None
        began, elsewhere = perf_counter(), host.accounted
        try:
            if self._iterator is None and self._snapshot and generators:
                generators.load(self._snapshot["generators"] or {})
            with generators or nullcontext(), self._setting:
                iterator = self._iterator if self._iterator is not None else self._begin()
                # Not `islice(iterator)`, which calls an `__iter__` that may start it over.
                items.extend(map(next, repeat(iterator, size)))
                # A source that has ended may have reset itself, so its state would start over.
                if self._stateful and len(items) == size:
                    snapshot = {"source": saved(self._source), "iterator": saved(iterator)}
        except Exception as error:
            return items, None, blame(error, self._label, f"item {position + len(items)}")
        finally:
            host.account(self._label, perf_counter() - began - (host.accounted - elsewhere))
        if snapshot:
            snapshot["generators"] = generators and generators.save()
            snapshot["inputs"] = [cursor.state() for cursor in self.inputs]
        return items, snapshot, None

    def _begin(self) -> Iterator[Any]:
        self._iterator, self._stateful = iter(()), False  # In force if starting fails.
        snapshot = self._snapshot or {}
        restore(self._source, snapshot.get("source"))
        iterator = self._start()
        restore(iterator, snapshot.get("iterator"))
        self._stateful = is_stateful(self._source) or is_stateful(iterator)
        if self._position and not self._snapshot_at and not (self._stateful or self._quiet):
            teller = self._source if isinstance(self._source, Replayed) else self._run.host
            teller.replaying(self._label, self._position)
        self._iterator = iterator
        return iterator
