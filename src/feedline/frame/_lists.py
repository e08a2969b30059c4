"""Whole-column operations on Arrow list arrays, cheap for ten rows as for a million."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[Any]


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """Wrap contiguous integers without the type sniffing of `pa.array`."""
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def offsets_of(array: pa.Array, dtype: type = np.int32) -> Ints:
    """View the offsets of a list, string or binary array."""
    if not len(array):  # An empty array need not have the buffer.
        return np.zeros(1, dtype)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array) + 1)[array.offset :]


def offsets_from(lengths: Ints) -> Ints:
    """Offsets of rows that have these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def unpack(lists: pa.Array) -> tuple[Ints, pa.Array]:
    """Split a list array into offsets that start at 0 and exactly the items they cover."""
    offsets = offsets_of(lists)
    first, last = int(offsets[0]), int(offsets[-1])
    items = lists.values
    if last - first == len(items):
        return offsets, items
    return offsets - first, items.slice(first, last - first)


def pack(offsets: Ints, items: pa.Array, like: pa.Array | None = None) -> pa.Array:
    """Build a list array, with nulls in the rows where `like` has them."""
    if len(items) >= 2**31:
        raise OverflowError("A column holds at most 2**31 list items. Use smaller frames.")
    valid = like.is_valid().buffers()[1] if like is not None and like.null_count else None
    buffers = [valid, pa.py_buffer(offsets.astype(np.int32, copy=False))]
    return pa.Array.from_buffers(pa.list_(items.type), len(offsets) - 1, buffers, children=[items])


def lengths(lists: pa.Array) -> Ints:
    """Number of items in each row."""
    offsets = offsets_of(lists)
    return offsets[1:] - offsets[:-1]


def cut(lists: pa.Array, start: int, stop: int | None) -> pa.Array:
    """Compute `row[start:stop]` for each row."""
    sizes = lengths(lists)
    if not len(sizes) or (start == 0 and (stop is None or sizes.max() <= stop)):
        return lists
    sizes = sizes.astype(np.int64)
    first, last = _bound(start, sizes), sizes if stop is None else _bound(stop, sizes)
    sizes = np.maximum(last - first, 0)
    offsets = offsets_from(sizes)
    shifts = (offsets_of(lists)[:-1] + first - offsets[:-1]).repeat(sizes)
    return pack(offsets, lists.values.take(from_numpy(shifts + np.arange(len(shifts)))), lists)


def _bound(index: int, sizes: Ints) -> Ints:
    return np.minimum(sizes, index) if index >= 0 else np.maximum(sizes + index, 0)


def insert(lists: pa.Array, item: pa.Array, *, front: bool) -> pa.Array:
    """Add the one element of `item` to the front or the back of each row."""
    offsets, items = unpack(lists)
    offsets = offsets + np.arange(len(offsets))
    old = np.ones(len(items) + len(lists), bool)
    old[offsets[:-1] if front else offsets[1:] - 1] = False
    if pa.types.is_integer(items.type) and not (items.null_count or item.null_count):
        numbers = item.to_numpy().repeat(len(old))
        numbers[old] = items.to_numpy()
        return pack(offsets, from_numpy(numbers), lists)
    picks = old.cumsum() * old
    return pack(offsets, pa.concat_arrays([item, items]).take(from_numpy(picks)), lists)
