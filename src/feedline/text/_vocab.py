"""A two-way table of tokens and indices."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import pyarrow as pa
import torch


class Vocab(torch.nn.Module):
    """Maps tokens to their positions in `tokens` and back. Call it on a list of tokens."""

    def __init__(self, tokens: Iterable[str] = (), default_index: int | None = None) -> None:
        super().__init__()
        # Tokenizers intern theirs too, so a lookup finds the very object and compares no text.
        self._tokens = [sys.intern(token) if type(token) is str else token for token in tokens]
        self._default = default_index
        self._array = pa.array([], pa.string())
        self._indices = {token: index for index, token in enumerate(self._tokens)}
        if len(self._indices) != len(self._tokens):
            [(token, _)] = Counter(self._tokens).most_common(1)
            raise RuntimeError(f"Duplicate token found in tokens list: {token}")

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tokens)

    def __contains__(self, token: str) -> bool:
        return token in self._indices

    def __getitem__(self, token: str) -> int:
        """The index of a token, or the default index."""
        if not isinstance(token, str):
            raise TypeError(f"A token is a str, not {token!r}. For an index, use lookup_token.")
        index = self._indices.get(token, self._default)
        if index is None:
            raise RuntimeError(
                f"Token {token} not found and default index is not set. "
                "Choose an index for unknown tokens with set_default_index."
            )
        return index

    def forward(self, tokens: Sequence[str]) -> list[int]:
        """The same as `lookup_indices`."""
        return self.lookup_indices(tokens)

    def lookup_indices(self, tokens: Sequence[str]) -> list[int]:
        """The index of each token."""
        if not isinstance(tokens, (list, tuple)):
            raise TypeError(f"Expected a list of tokens, not {tokens!r:.80}. For one, use [token].")
        try:
            return list(map(self._indices.__getitem__, tokens))
        except KeyError:
            return list(map(self.__getitem__, tokens))

    def lookup_token(self, index: int) -> str:
        """The token at an index."""
        self._check(index, len(self))
        return self._tokens[index]

    def lookup_tokens(self, indices: Iterable[int]) -> list[str]:
        """The token at each index."""
        return list(map(self.lookup_token, indices))

    def get_stoi(self) -> dict[str, int]:
        """A new dict from tokens to indices."""
        return dict(self._indices)

    def get_itos(self) -> list[str]:
        """A new list of the tokens, by index."""
        return list(self._tokens)

    def set_default_index(self, index: int | None) -> None:
        """Set the index of unknown tokens. With None, they are an error."""
        self._default = index

    def get_default_index(self) -> int | None:
        """The index of unknown tokens, if there is one."""
        return self._default

    def insert_token(self, token: str, index: int) -> None:
        """Add a token at an index, moving the later ones up."""
        if token in self:
            raise RuntimeError(
                f"Token {token} already exists in the Vocab with index: {self[token]}"
            )
        self._check(index, len(self) + 1)
        self._tokens.insert(index, token)
        self._indices.update(zip(self._tokens[index:], range(index, len(self)), strict=True))

    def append_token(self, token: str) -> None:
        """Add a token at the end."""
        self.insert_token(token, len(self))

    def _as_array(self) -> pa.Array:
        if len(self._array) != len(self):  # Every change of the tokens adds one.
            self._array = pa.array(self._tokens, pa.string())
        return self._array

    def _check(self, index: int, stop: int) -> None:
        if not 0 <= index < stop:
            raise RuntimeError(
                f"Specified index {index} is out of bounds for vocab of size {len(self)}"
            )


def vocab(
    ordered_dict: Mapping[str, int],
    min_freq: int = 1,
    specials: Sequence[str] | None = None,
    special_first: bool = True,
) -> Vocab:
    """Make a vocabulary of the tokens counted at least `min_freq` times, in the given order."""
    specials = list(specials or ())
    taken = set(specials)
    tokens = [t for t, count in ordered_dict.items() if count >= min_freq and t not in taken]
    return Vocab(specials + tokens if special_first else tokens + specials)


def build_vocab_from_iterator(
    iterator: Iterable[Iterable[str]],
    min_freq: int = 1,
    specials: Sequence[str] | None = None,
    special_first: bool = True,
    max_tokens: int | None = None,
) -> Vocab:
    """Make a vocabulary from lists of tokens, commonest first. `max_tokens` counts `specials`."""
    specials = specials or ()
    if max_tokens is not None and max_tokens <= len(specials):
        raise AssertionError(f"max_tokens={max_tokens} leaves no room beside the special tokens.")
    counts = Counter(chain.from_iterable(iterator))
    for token in specials:
        del counts[token]
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    room = None if max_tokens is None else max_tokens - len(specials)
    return vocab(dict(ranked[:room]), min_freq, specials, special_first)
