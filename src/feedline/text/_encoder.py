"""Text to packed ids, tokenizing each distinct word once."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.frame import _lists
from feedline.text import _library
from feedline.text._boundaries import find_boundaries

MEMORY_BYTES = 32 << 20
_ENTRY_BYTES = 130  # Two object headers and a dict slot.
_ENCODE_WHOLE = _library.pack([-1])
# Below this much text, Python's string operations beat the fixed cost of Arrow's.
_SMALL_BYTES = 4096


def packed_array(offsets: NDArray[Any], data: Any) -> pa.Array:
    """Rows of packed ids, from the offsets of their bytes."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _from_rows(rows: Sequence[bytes]) -> pa.Array:
    return pa.array(rows, pa.large_binary())


def to_lists(rows: pa.Array) -> pa.Array:
    """View rows of packed ids as lists of int64."""
    offsets = _lists.offsets_of(rows, np.int64) // _library.ID_SIZE
    ids = pa.Array.from_buffers(pa.int64(), offsets[-1], [None, rows.buffers()[2]])
    return _lists.pack(offsets, ids)


class Encoder:
    """Gives what `backend.encode(text, add_special_tokens=False)` would, as packed ids.

    Threads may share one: the memory is only ever added to or replaced as a whole.
    """

    def __init__(self, backend: Any, encode_special_tokens: bool = False) -> None:
        self.backend = _library.bare_copy(backend)
        self.backend.encode_special_tokens |= encode_special_tokens
        self._boundaries = None if _library.is_random(backend) else find_boundaries(self.backend)
        self._memory: dict[str, bytes] = {}
        self._memory_bytes = 0
        if self._boundaries is not None:
            self._split = self._boundaries.pattern().findall
            self._encode_words = _library.ShortTexts(self.backend)

    def __reduce__(self) -> tuple[Any, ...]:
        # The library's own pickle leaves that flag out.
        return Encoder, (self.backend, self.backend.encode_special_tokens)

    def rows(self, texts: Sequence[str]) -> list[bytes]:
        """Encode Python strings."""
        if self._boundaries is None:
            return _library.encode(self.backend, list(texts))
        words = list(map(self._split, texts))
        memory = self._memory
        if new := set(chain.from_iterable(words)).difference(memory):
            self._learn(list(new), memory)
        ids_of = memory.__getitem__
        rows = [b"".join(map(ids_of, row)) for row in words]
        return self._settle(rows, texts) if self._boundaries.has_doubts else rows

    def column(self, texts: pa.Array) -> pa.Array:
        """Encode a string array without nulls. Python sees its distinct words only."""
        offsets = _lists.offsets_of(texts)
        first, last = int(offsets[0]), int(offsets[-1])
        if self._boundaries is None or last - first < _SMALL_BYTES:
            return _from_rows(self.rows(texts.to_pylist()))
        data = np.frombuffer(texts.buffers()[2], np.uint8, last)[first:]
        marks = self._boundaries.starts(data)
        marks[offsets - first] = True
        starts = np.flatnonzero(marks)
        buffers = [None, pa.py_buffer(starts), pa.py_buffer(data)]
        words = pa.Array.from_buffers(pa.large_string(), len(starts) - 1, buffers)
        coded = words.dictionary_encode()

        distinct, memory = coded.dictionary.to_pylist(), self._memory
        if new := [word for word in distinct if word not in memory]:
            self._learn(new, memory)
        ids = _from_rows(list(map(memory.__getitem__, distinct))).take(coded.indices)
        bounds = _lists.offsets_of(ids, np.int64)[np.searchsorted(starts, offsets - first)]
        rows = packed_array(bounds, ids.buffers()[2])
        if self._boundaries.has_doubts:
            doubtful = pc.match_substring(rows, _ENCODE_WHOLE)
            if doubtful.true_count:
                whole = _library.encode(self.backend, texts.filter(doubtful).to_pylist())
                return pc.replace_with_mask(rows, doubtful, _from_rows(whole))
        return rows

    def _learn(self, words: list[str], memory: dict[str, bytes]) -> None:
        """Add words to `memory`, which stays whole for the caller even if it is retired."""
        assert self._boundaries is not None
        ids = self._encode_words(words)
        if self._boundaries.has_doubts:
            doubts = map(self._boundaries.doubts, words)
            ids = [_ENCODE_WHOLE if doubt else own for own, doubt in zip(ids, doubts, strict=True)]
        memory.update(zip(words, ids, strict=True))
        self._memory_bytes += _ENTRY_BYTES * len(ids) + sum(map(len, chain(words, ids)))
        if self._memory_bytes > MEMORY_BYTES:
            self._memory, self._memory_bytes = {}, 0

    def _settle(self, rows: list[bytes], texts: Sequence[str]) -> list[bytes]:
        if doubtful := [i for i, row in enumerate(rows) if _ENCODE_WHOLE in row]:
            whole = _library.encode(self.backend, [texts[i] for i in doubtful])
            for i, row in zip(doubtful, whole, strict=True):
                rows[i] = row
        return rows
