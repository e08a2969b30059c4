"""Random permutations that can be read at any position, in constant memory."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from feedline._random.seeds import noise

Indices = NDArray[np.int64]

# A Feistel network is measurably biased on tiny domains; these are cheap to sort instead.
_SORTED_UP_TO = 2**14
_ROUNDS = 3


def random_order(size: int, seed: int) -> Indices:
    """A whole permutation. Unlike NumPy's own, it is the same in every NumPy release."""
    return np.argsort(noise(seed, 0, size))


_small_order = lru_cache(maxsize=16)(random_order)


def permute(positions: Indices, size: int, seed: int) -> Indices:
    """The values at these positions of the permutation of `range(size)` that the seed picks."""
    if size <= _SORTED_UP_TO:
        return _small_order(size, seed)[positions]
    values = _feistel(positions, size, seed)
    # The network covers a little more than the range. Going round again keeps it a bijection.
    while len(outside := np.flatnonzero(values >= size)):
        values[outside] = _feistel(values[outside], size, seed)
    return values


def _feistel(values: Indices, size: int, seed: int) -> Indices:
    """Permute a grid of `rows` by `2**bits` cells, by shifting rows and columns in turn."""
    bits = (size.bit_length() + 1) // 2
    rows = np.uint32(-(-size >> bits))
    row, column = (values >> bits).astype(np.uint32), (values & 2**bits - 1).astype(np.uint32)
    for column_key, row_key in noise(seed, 0, 2 * _ROUNDS).astype(np.uint32).reshape(-1, 2):
        column ^= _scramble(row, column_key) >> np.uint32(32 - bits)
        row += _scramble(column, row_key) >> np.uint32(1)
        row -= row // rows * rows  # NumPy vectorises division by a constant, but not `%`.
    return np.asarray(row.astype(np.int64) << bits | column)


def _scramble(words: NDArray[np.uint32], key: np.uint32) -> NDArray[np.uint32]:
    mixed = words ^ key
    mixed *= np.uint32(0x9E3779B1)
    mixed ^= mixed >> np.uint32(15)
    mixed *= np.uint32(0x85EBCA77)
    mixed ^= mixed >> np.uint32(13)
    return mixed
