"""GPT-2's splitting and merging for thousands of words at once, in NumPy.

The library spends microseconds on each word, which is what limits text with few repeated words.
Here every step does one merge in every word, so the cost of a call is shared by all of them.
"""

import json
import re
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from typing_extensions import Self

from feedline.frame import _lists
from feedline.text import _library, _packed
from feedline.text._boundaries import steps

Ints = NDArray[Any]
Marks = NDArray[np.bool_]

_UNKNOWN, _LETTER, _NUMBER, _SPACE, _OTHER = range(5)
_CONTRACTIONS = (b"s", b"t", b"m", b"d", b"re", b"ve", b"ll")
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_SHARED_SLOT = -1
# A step costs about as much as the library takes for this many words.
_FEWEST_WORDS = 16
_MOST_STEPS = 128
_MOST_ADDED_TOKENS = 1000  # They must fit in one regular expression.
_CHUNK_BYTES = 1 << 16  # Keeps the working arrays in cache.


def _stand_ins() -> list[str]:
    """The printable character that byte-level vocabularies write for each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


_SPACE_STAND_IN = _stand_ins()[ord(" ")]


class _Merges:
    """Looks up the ranks of pairs of ids, in a hash table with sorted keys behind it."""

    def __init__(self, left: Ints, right: Ints, merged: Ints) -> None:
        self.none = len(merged)
        self.merged = merged
        self._keys = np.append(left << 32 | right, -1)
        self._order = np.argsort(self._keys, kind="stable")
        self._sorted = self._keys[self._order]
        bits = (8 * len(self._keys)).bit_length()
        self._shift = np.uint64(64 - bits)
        slots = self._slots(self._keys[:-1])
        self._table = np.full(1 << bits, self.none, np.int32)
        self._table[slots] = np.arange(self.none)
        self._table[np.bincount(slots, minlength=1 << bits) > 1] = _SHARED_SLOT

    def _slots(self, keys: Ints) -> Ints:
        return (keys.view(np.uint64) * _MIXER >> self._shift).view(np.int64)

    def ranks(self, left: Ints, right: Ints) -> Ints:
        """The rank of each pair, or `none`."""
        keys = left << 32 | right
        ranks = self._table.take(self._slots(keys)).astype(np.int64)
        shared = np.flatnonzero(ranks == _SHARED_SLOT)
        # Of a pair that is listed twice, the library keeps the last.
        ranks[shared] = self._order.take(self._sorted.searchsorted(keys[shared], "right") - 1)
        return np.where(self._keys.take(ranks) == keys, ranks, self.none)


@lru_cache(maxsize=2)
def _tables(model_json: bytes) -> tuple[Ints, _Merges] | None:
    """The id of each byte and the merges, if the model is a BPE of all bytes with no options."""
    model = json.loads(model_json)
    options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    if model["type"] != "BPE" or any(map(model.get, options)) or not model["merges"]:
        return None
    vocab, alphabet = model["vocab"], _stand_ins()
    if not all(symbol in vocab for symbol in alphabet):
        return None
    left, right = ([merge[side] for merge in model["merges"]] for side in (0, 1))
    parts = (alphabet, left, right, map(str.__add__, left, right))
    byte_ids, *merges = (np.fromiter(map(vocab.get, part), np.int64) for part in parts)
    return byte_ids, _Merges(*merges)


class ByteBPE:
    """Does the work of a plain byte-level BPE tokenizer on an array of short texts."""

    def __init__(self, backend: Any, byte_ids: Ints, merges: _Merges) -> None:
        self._backend = backend
        self._byte_ids = byte_ids
        self._merges = merges
        self._byte_ranks = merges.ranks(byte_ids.repeat(256), np.tile(byte_ids, 256))
        self._classes = np.zeros(0x110000, np.uint8)
        self._classify(np.arange(128))
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        inside = "|".join(token for token in added if re.fullmatch("[ A-Za-z]+", token))
        self._is_plain = re.compile(f"(?!.*(?:{inside or '(?!)'})) ?[A-Za-z]+").fullmatch
        self._added = "|".join("".join(rf"\x{{{ord(c):x}}}" for c in token) for token in added)

    @classmethod
    def of(cls, backend: Any) -> Self | None:
        """The equivalent of a `tokenizers.Tokenizer`, if it is of the plain kind."""
        match steps(backend.normalizer), steps(backend.pre_tokenizer):
            case [], [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
                if len(backend.get_added_tokens_decoder()) <= _MOST_ADDED_TOKENS:
                    tables = _tables(backend.model.__getstate__())
                    return tables and cls(backend, *tables)
        return None

    def __call__(self, texts: pa.Array) -> pa.Array:
        """Encode a large-string array of texts that are not empty, as rows of packed ids."""
        bounds = _lists.offsets_of(texts, np.int64)
        data = np.frombuffer(texts.buffers()[2], np.uint8, bounds[-1])
        by_library = np.zeros(len(texts), bool)
        if self._added:
            by_library |= pc.match_substring_regex(texts, self._added).to_numpy(False)
        cuts = bounds.searchsorted(np.arange(bounds[0], bounds[-1], _CHUNK_BYTES))
        ids, sizes = [], []
        for first, last in pairwise(sorted({*cuts.tolist(), len(texts)})):
            chunk = data[bounds[first] : bounds[last]]
            edges = bounds[first : last + 1] - bounds[first]
            symbols, alive, unfinished = self._merge(chunk, self._split(chunk, edges))
            ids.append(symbols.take(np.flatnonzero(alive)))
            sizes.append(np.add.reduceat(alive, edges[:-1], dtype=np.int64))
            by_library[first + edges.searchsorted(unfinished, "right") - 1] = True
        offsets = _lists.offsets_from(np.concatenate(sizes)) * _packed.ID_SIZE
        rows = _packed.from_buffers(offsets, np.concatenate(ids))
        return _library.redo(self._backend, texts, rows, pa.array(by_library))

    def few(self, words: list[str]) -> list[bytes]:
        """Encode too few words for arrays. Most are one pre-token, and need only the model."""
        tokenize, plain = self._backend.model.tokenize, self._is_plain
        return [
            _packed.pack([token.id for token in tokenize(word.replace(" ", _SPACE_STAND_IN))])
            if plain(word)
            else _library.encode(self._backend, [word])[0]
            for word in words
        ]

    def _classify(self, codes: Ints) -> Ints:
        """Ask the library's own pattern, whose Unicode tables may differ from Python's."""
        split = self._backend.pre_tokenizer.pre_tokenize_str
        for code in np.unique(codes[self._classes[codes] == _UNKNOWN]).tolist():
            runs = ((_LETTER, "a"), (_OTHER, "!"), (_NUMBER, "0"))
            joined = (kind for kind, first in runs if len(split(first + chr(code))) == 1)
            self._classes[code] = next(joined, _SPACE)
        return self._classes[codes]

    def _split(self, data: NDArray[np.uint8], bounds: Ints) -> Marks:
        """Mark the bytes where a pre-token starts, and one more for the end."""
        classes = self._classes.take(data)
        if len(wide := np.flatnonzero(data > 127)):
            high = data[wide]
            codes = np.frombuffer(high.tobytes().decode().encode("utf-32-le"), np.uint32)
            classes[wide] = self._classify(codes)[(high > 191).cumsum() - 1]
        edges = np.zeros(len(data) + 3, bool)
        edges[bounds] = True
        marks = edges[:-2].copy()
        marks[1:-1] |= classes[1:] != classes[:-1]

        # The last whitespace before a word leaves its run, and joins the word if it is a space.
        spaces = classes == _SPACE
        last = np.flatnonzero(spaces[:-1] & ~spaces[1:] & ~edges[1:-3])
        marks[last + 1] = data[last] != 32
        for _ in range(2):
            last -= data[last] >> 6 == 2  # Back to the first byte of the character.
        marks[last] = True

        quotes = np.flatnonzero(marks[:-1] & (data == ord("'")))
        for ending in _CONTRACTIONS if len(quotes) else ():
            found = quotes
            for step, byte in enumerate(ending, 1):
                found = found[~edges[found + step] & (data.take(found + step, mode="clip") == byte)]
            marks[found + 1], marks[found + len(ending) + 1] = False, True
        return marks

    def _merge(self, data: NDArray[np.uint8], marks: Marks) -> tuple[Ints, Marks, Ints]:
        """Merge the leftmost pair of the lowest rank in each pre-token, again and again.

        Returns an id for each byte, the bytes that still start a symbol, and the starts of the
        few long pre-tokens that were left unfinished.
        """
        size, merges = len(data), self._merges
        positions = np.arange(-1, size + 2)
        before, here, after = positions[:-2].copy(), positions[1:-2], positions[2:].copy()
        ids = np.append(self._byte_ids.take(data), 0)
        alive = np.ones(size, bool)
        # A rank above the position of its pair's left symbol, so that a minimum gives both.
        none = merges.none << 32
        pairs = np.full(size, none)
        pairs[:-1] = self._byte_ranks.take(data[:-1].astype(np.uint16) << 8 | data[1:]) << 32
        pairs[marks[1:]] = none
        pairs |= here

        starts = np.flatnonzero(marks[:-1])
        for step in range(_MOST_STEPS + 1):
            # A stretch also covers the finished pre-tokens after it, which hold only `none`.
            best = np.minimum.reduceat(pairs, starts)
            if not (going := best < none).all():
                starts, best = starts[going], best[going]
            if len(starts) < _FEWEST_WORDS or step == _MOST_STEPS:
                break
            left, new = best & 0xFFFFFFFF, merges.merged.take(best >> 32)
            gone = after.take(left)
            right = after.take(gone)
            ids[left], alive[gone], pairs[gone] = new, False, none
            after[left], before[right] = right, left
            ranks = merges.ranks(new, ids.take(right))
            pairs[left] = np.where(marks.take(right), none, ranks << 32 | left)
            inner = np.flatnonzero(left != starts)
            previous = before.take(left.take(inner))
            pairs[previous] = merges.ranks(ids.take(previous), new.take(inner)) << 32 | previous
        return ids, alive, starts
