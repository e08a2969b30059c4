"""Reseeding around each unit of a stage's work."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

from feedline._random import globals as global_generators
from feedline._random.owned import Owned
from feedline._random.seeds import derive

_threads = threading.RLock()


class Seeder:
    """Seeds the global generators, and those that users' objects own."""

    def __init__(self, code: Iterable[Any], reseeds: bool, shields: bool, threaded: bool) -> None:
        self._code, self._reseeds, self._shields = tuple(code), reseeds, shields
        # Some objects make their generator on first use, and then each worker has the same.
        self._threaded, self._looks_again = threaded, not shields
        self._seeds: global_generators.Seeds | None = None
        self._find()

    def _find(self) -> None:
        with _threads:
            owned = Owned(self._code)
        self._owned = owned if owned.generators else None

    def take(self) -> Any:
        """The generators' states, which must be replaced by `begin` before their next use."""
        return self._reseeds and global_generators.take(), self._owned and self._owned.take()

    def _put(self, states: Any) -> None:
        if states[0]:
            global_generators.put(states[0])
        if self._owned and states[1]:
            self._owned.put(states[1])

    def begin(self, key: int, position: int, paused: Any) -> None:
        """Start a unit, or go on with one from the states that `take` gave."""
        if self._threaded and self._owned:
            _threads.acquire()  # Threads share the objects, so they take turns with them.
        if self._shields:
            self._outer = self.take()
        if paused:
            self._put(paused)
            return
        if self._reseeds:
            if self._seeds is None or self._seeds.key != key:
                self._seeds = global_generators.Seeds(key)
            self._seeds.put(position)
        if self._owned:
            self._owned.seed(derive(key, position))

    def end(self, finished: bool) -> None:
        if self._shields:
            self._put(self._outer)
        if self._threaded and self._owned:
            _threads.release()
        if finished and self._looks_again:
            self._looks_again = False
            if self._owned is None:
                self._find()
