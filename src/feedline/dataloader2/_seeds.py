"""`SeedGenerator`, and the seed that ranks agree on."""

from __future__ import annotations

import copy
import operator
from typing import Any

from feedline._engine.agreement import VOTE_SECONDS, first_ranks_seed, members_of
from feedline._random.seeds import draw_seed

_WORD, _LONG = 2**32 - 1, 2**64 - 1
#: In a counter, this bit tells the keys of spawned streams from a stream's own seeds.
_SPAWNED = 1 << 127


def _philox(key: int, counter: int) -> int:
    """The 128 bits of Philox4x32-10 (Salmon et al., 2011). NumPy has only the 4x64 variant."""
    a, b, c, d = (counter >> shift & _WORD for shift in (0, 32, 64, 96))
    low, high = key & _WORD, key >> 32
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ low, second & _WORD, first >> 32 ^ d ^ high, first & _WORD
        low, high = low + 0x9E3779B9 & _WORD, high + 0xBB67AE85 & _WORD
    return a | b << 32 | c << 64 | d << 96


def _nth(key: int, number: int) -> int:
    return _philox(key, 1 + number // 2) >> 64 * (number % 2) & _LONG


def as_uint64(seed: int) -> int:
    if (seed := operator.index(seed)) > _LONG:
        raise ValueError(f"Expected an uint64 seed, but got {seed}.")
    return seed & _LONG


class SeedGenerator:
    """Two streams of 64-bit seeds: one that all workers and ranks share, and a private one.

    Without a `seed`, one is drawn from torch's global generator.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start both streams anew."""
        self._shared_key = self._private_key = draw_seed() if seed is None else as_uint64(seed)
        self._shared_count = self._private_count = 0

    def generate_shared_seed(self) -> int:
        """The next seed of the stream that `spawn` keeps."""
        self._shared_count += 1
        return _nth(self._shared_key, self._shared_count - 1)

    def generate_seed(self) -> int:
        """The next seed of the private stream."""
        self._private_count += 1
        return _nth(self._private_key, self._private_count - 1)

    def spawn(self, worker_id: int, inplace: bool = False) -> SeedGenerator:
        """The generator of a worker or rank: the same shared stream, and a new private one."""
        if worker_id < 0:
            raise ValueError(f"Expected `worker_id` equal or larger than 0, but got {worker_id}.")
        child = self if inplace else copy.copy(self)
        child._private_key = _philox(self._private_key, _SPAWNED | int(worker_id)) & _LONG
        child._private_count = 0
        return child


def dist_share_seed(seed: int, process_group: Any = None) -> int:
    """The seed that the first rank of the group passes. Every rank of it has to call this."""
    return first_ranks_seed(seed, members_of(process_group, "dist_share_seed"), VOTE_SECONDS)
