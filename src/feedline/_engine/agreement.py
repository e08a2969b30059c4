"""Agreeing with other ranks, through the process group's key-value store alone.

A collective would have to be ordered with the job's own, and would block a rank that merely peeks
at a batch.
"""

from __future__ import annotations

import os
import time
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from feedline._engine.notices import announce

#: How long a worker or a rank may be awaited before a log line says so.
STALL_SECONDS = 60.0
VOTE_SECONDS = 1800.0
_HAS_BATCH = 2**32

_passes: Counter[str] = Counter()
_first_votes: dict[str, str] = {}


class PrefetchTimeoutError(RuntimeError):
    """Some rank did not reach a step at which all ranks have to agree."""


def members_of(group: Any, user: str) -> tuple[int, ...]:
    """The global ranks of a process group, by default of the world."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"Torch Distributed is required to be initialized to use `{user}`. Call "
            "torch.distributed.init_process_group() first."
        )
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def job_store() -> Any:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(f"feedline/{attempt}", c10d._get_default_store())


def poll(done: Callable[[], bool], seconds: float) -> bool:
    """Unlike the store's own wait, this lets Ctrl-C in and other threads use the store."""
    began = time.monotonic()
    while not done():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(min(0.01, 0.00005 + waited / 8))
    return True


def first_ranks_seed(seed: int, members: tuple[int, ...], timeout: float) -> int:
    """The first member's seed. All wait for all, or one that ran ahead would pair up wrongly."""
    store, subject = job_store(), f"seed/{zlib.crc32(repr(members).encode()):x}"
    number = _passes[subject]
    _passes[subject] += 1
    if leads := dist.get_rank() == members[0]:
        store.set(f"{subject}/{number}", str(seed))
    arrivals = f"{subject}/{number}/arrivals"
    store.add(arrivals, 1)
    if not poll(lambda: store.add(arrivals, 0) == len(members), timeout):
        raise PrefetchTimeoutError(
            f"Only {store.add(arrivals, 0)} of {len(members)} ranks started this epoch in "
            f"{timeout:g} s. Every rank has to call iter() on the loader equally often."
        )
    if leads and number:
        store.delete_key(f"{subject}/{number - 1}")
        store.delete_key(f"{subject}/{number - 1}/arrivals")
    return int(store.get(f"{subject}/{number}"))


class Ballot:
    """Settles, step by step, whether a pass goes on when no rank knows its own length."""

    def __init__(self, members: tuple[int, ...], subject: object, timeout: float) -> None:
        self._store, self._size, self._timeout = job_store(), len(members), timeout or VOTE_SECONDS
        self._subject = f"{zlib.crc32(repr((members, subject)).encode()):x}"
        self._name, self._round = "", 0

    def goes_on(self, has_batch: bool, needs_all: bool, step: int = 0) -> bool:
        """Whether any rank has a batch for this step, or all have."""
        if not self._round:  # The vote of a peek says nothing of a pass that starts elsewhere.
            self._subject += f"+{step}"
        self._vote(has_batch)
        if has_batch != needs_all:
            return has_batch
        tally = [0, 0]

        def settled() -> bool:
            tally[:] = have, voted = divmod(int(self._store.add(key, 0)), _HAS_BATCH)
            return voted == self._size or (have < voted if needs_all else have > 0)

        key = f"{self._name}/{self._round - 1}"
        patience = min(STALL_SECONDS, self._timeout)
        if not (done := poll(settled, patience)) and patience < self._timeout:
            announce(
                "log",
                f"Only {tally[1]} of {self._size} ranks have reached this step of the loader after "
                f"{patience:.0f} s. If one rank reads it alone, pass shard=False.",
            )
        if not (done or poll(settled, self._timeout - patience)):
            raise PrefetchTimeoutError(
                f"Only {tally[1]} of {self._size} ranks reached this step of the loader in "
                f'{self._timeout:g} s. Every rank has to iterate it, or pass uneven="allow".'
            )
        return tally[0] == self._size if needs_all else tally[0] > 0

    def _vote(self, has_batch: bool) -> None:
        subject, number = self._subject, self._round
        self._round += 1
        if not number:
            # A peek at the first batch is no pass yet, and its vote stands for the real one.
            self._name = f"{subject}/{_passes[subject]}"
            if _first_votes.get(subject) == self._name:
                return
            _first_votes[subject] = self._name
        elif number == 1:
            self.close()
        total = self._store.add(f"{self._name}/{number}", 1 + has_batch * _HAS_BATCH)
        if number and total % _HAS_BATCH == self._size:  # All have read the round before.
            self._store.delete_key(f"{self._name}/{number - 1}")

    def close(self) -> None:
        """Count this pass, so that the next has keys of its own."""
        _passes[self._subject] += self._name == f"{self._subject}/{_passes[self._subject]}"
