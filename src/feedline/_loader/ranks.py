"""Which share this rank reads, and what it has to agree on with the others.

Ranks talk only through the process group's key-value store. A collective would have to be ordered
with the job's own, and would block a rank that merely peeks at a batch.
"""

from __future__ import annotations

import os
import time
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from feedline._pipes.run import Share

#: How long a group without rank 0 waits for it, in case it has no loader.
_SEED_SECONDS = 10.0
_VOTE_SECONDS = 1800.0
_HAS_BATCH = 2**32

_passes: Counter[str] = Counter()
_first_votes: dict[str, str] = {}


class Ranks(NamedTuple):
    share: Share
    #: The global ranks of the process group, if there is one.
    members: tuple[int, ...] | None = None


def world() -> Share:
    if dist.is_available() and dist.is_initialized():
        return Share(dist.get_rank(), dist.get_world_size())
    return Share()


def check_shard(shard: Any) -> None:
    if isinstance(shard, tuple | list):
        numbers = len(shard) == 2 and all(isinstance(number, int) for number in shard)
        if not numbers or not 0 <= shard[0] < shard[1]:
            raise ValueError(f"shard={shard!r} must be (rank, world_size), with 0 <= rank < size.")
    elif not (shard is None or isinstance(shard, bool) or _is_group(shard)):
        raise TypeError(
            f"shard must be True, False, (rank, world_size) or a process group that this rank is "
            f"in, not {shard!r}."
        )


def _is_group(value: Any) -> bool:
    return dist.is_available() and isinstance(value, dist.ProcessGroup)


def ranks_of(shard: Any) -> Ranks:
    if isinstance(shard, tuple | list):
        return Ranks(Share(*shard))
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks(Share())
    group: Any = dist.group.WORLD if shard is True else shard
    members = tuple(dist.get_process_group_ranks(group))
    return Ranks(Share(dist.get_rank(group), len(members)), members)


def _store() -> Any:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"feedline/{attempt}", dist.distributed_c10d._get_default_store())


def _poll(done: Callable[[], bool], seconds: float) -> bool:
    """Unlike the store's own wait, this lets Ctrl-C in and other threads use the store."""
    began = time.monotonic()
    while not done():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(min(0.01, 0.00005 + waited / 8))
    return True


def offer_seed() -> None:
    """On rank 0, publish the job's seed. It is set once, so no two ranks can ever differ."""
    if dist.is_available() and dist.is_initialized() and dist.get_rank() == 0:
        _store().compare_set("seed", "", str(torch.initial_seed()))


def shared_seed(ranks: Ranks) -> int:
    if ranks.members is None:
        return 0
    offer_seed()
    store = _store()
    _poll(lambda: store.check(["seed"]), _VOTE_SECONDS if 0 in ranks.members else _SEED_SECONDS)
    return int(store.compare_set("seed", "", str(torch.initial_seed())))


class Ballot:
    """Settles, step by step, whether a pass goes on when no rank knows its own length."""

    def __init__(self, ranks: Ranks, subject: object, timeout: float) -> None:
        self._store, self._size, self._timeout = _store(), ranks.share.of, timeout or _VOTE_SECONDS
        self._subject = f"{zlib.crc32(repr((ranks.members, subject)).encode()):x}"
        self._name, self._round = "", 0

    def goes_on(self, has_batch: bool, needs_all: bool) -> bool:
        """Whether any rank has a batch for this step, or all have."""
        self._vote(has_batch)
        if has_batch != needs_all:
            return has_batch
        tally = [0, 0]

        def settled() -> bool:
            tally[:] = have, voted = divmod(self._store.add(key, 0), _HAS_BATCH)
            return voted == self._size or (have < voted if needs_all else have > 0)

        key = f"{self._name}/{self._round - 1}"
        if not _poll(settled, self._timeout):
            raise RuntimeError(
                f"Only {tally[1]} of {self._size} ranks reached this step of the loader in "
                f'{self._timeout:.0f} s. Every rank has to iterate it, or pass uneven="allow".'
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
