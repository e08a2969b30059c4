"""A list that forked workers can read without copying it."""

import io
import operator
import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar, overload

import numpy as np
import torch
from numpy.typing import NDArray

from feedline._errors import annotate

T = TypeVar("T")

# Each item is stored as one of these bytes, followed by its content.
_TEXT, _BYTES, _PICKLE = range(3)
_SHOWN = 6


class PackedList(Sequence[T]):
    """A read-only sequence held in two flat buffers.

    Reading an item of a plain list writes to its reference count, so each forked worker slowly
    copies the whole list. A `PackedList` holds no Python objects and stays shared. Every read
    builds a new object: changing it does not change the list.

    Args:
        items: Any iterable of strings, bytes or picklable objects. It is read once.
    """

    __slots__ = ("_bytes", "_data", "_ends", "_offsets", "_starts")

    def __init__(self, items: Iterable[T] = ()) -> None:
        data, offsets = bytearray(), array("q", [0])
        item: Any
        for item in items:
            if type(item) is str:
                data.append(_TEXT)
                data += item.encode("utf-8", "surrogatepass")
            elif type(item) is bytes:
                data.append(_BYTES)
                data += item
            else:
                data.append(_PICKLE)
                data += _pickled(item, len(offsets) - 1)
            offsets.append(len(data))
        self.__setstate__((np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64)))

    def __getstate__(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        return self._data, self._offsets

    def __setstate__(self, state: tuple[NDArray[np.uint8], NDArray[np.int64]]) -> None:
        self._data, self._offsets = state
        # Indexing a memoryview is several times quicker than indexing an array.
        self._bytes = self._data.data
        offsets = self._offsets.data.cast("B").cast("q")
        self._starts, self._ends = offsets[:-1], offsets[1:]

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> "PackedList[T]": ...

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return PackedList(map(self.__getitem__, range(len(self))[index]))
        try:
            start = self._starts[index]
        except IndexError:
            raise IndexError(f"Index {index} is outside a PackedList of {len(self)}.") from None
        except (TypeError, NotImplementedError):
            kind = type(index).__name__
            raise TypeError(f"PackedList indices must be integers or slices, not {kind}.") from None
        data = self._bytes
        tag, content = data[start], data[start + 1 : self._ends[index]]
        if tag == _TEXT:
            return str(content, "utf-8", "surrogatepass")
        return content.tobytes() if tag == _BYTES else pickle.loads(content)

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, PackedList)):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, islice(self, _SHOWN)))
        rest = f", ... {len(self) - _SHOWN:,} more" if len(self) > _SHOWN else ""
        return f"PackedList([{shown}{rest}])"


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # One row of a tensor would otherwise bring the whole tensor along.
        if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
            if value.layout is not torch.strided or value.is_nested or vars(value):
                return NotImplemented
            own: Any = value.clone()
            try:
                return torch.from_numpy, (own.numpy(),)  # also far quicker to load
            except TypeError:  # NumPy lacks the dtype
                return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pickled(item: object, position: int) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(item)
    except Exception as error:
        annotate(error, f"PackedList pickles its items, and item {position} cannot be pickled.")
        raise
    return file.getvalue()
