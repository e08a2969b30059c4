"""torchtext's transforms of token lists."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from feedline.frame import _lists
from feedline.text import _files, _functional
from feedline.text._transform import Transform, is_batch, over_items, over_lists, texts_of
from feedline.text._vocab import Vocab

# Fewer tokens than this are mostly distinct anyway.
_FEW_TOKENS = 512


class Sequential(torch.nn.Sequential):
    """Applies transforms in order. It has a column form if they all do."""

    @property
    def map_column(self) -> Callable[[pa.Array], pa.Array] | None:
        """The column form, or None."""
        forms = [getattr(module, "map_column", None) for module in self]
        changed = type(self).forward is not torch.nn.Sequential.forward
        return None if changed or None in forms else partial(_in_order, forms)


def _in_order(forms: list[Any], column: pa.Array) -> pa.Array:
    for form in forms:
        column = form(column)
    return column


class Truncate(Transform):
    """Keeps the first `max_seq_len` tokens."""

    def __init__(self, max_seq_len: int) -> None:
        super().__init__()
        self.max_seq_len = max_seq_len

    def forward(self, input: Any) -> Any:
        """Truncate a list of tokens, or each list of a batch."""
        return _functional.truncate(input, self.max_seq_len)

    def map_column(self, column: pa.Array) -> pa.Array:
        """Truncate every row of an Arrow column."""
        return over_lists(lambda lists: _lists.cut(lists, 0, self.max_seq_len), column, int, str)


class AddToken(Transform):
    """Adds a token at the start or the end."""

    def __init__(self, token: int | str, begin: bool = True) -> None:
        super().__init__()
        self.token = token
        self.begin = begin

    def forward(self, input: Any) -> Any:
        """Add the token to a list of tokens, or to each list of a batch."""
        return _functional.add_token(input, self.token, self.begin)

    def map_column(self, column: pa.Array) -> pa.Array:
        """Add the token to every row of an Arrow column."""
        kind = column.type
        if type(kind) is pa.ListType and kind.value_type.num_fields:
            # An empty batch reads as an empty list and gets a token, which no Arrow type holds.
            return pa.array([self.forward(row) for row in column.to_pylist()])
        return over_lists(self._insert, column, _functional.token_kind(self.token))

    def _insert(self, lists: pa.Array) -> pa.Array:
        kind = lists.type.value_type
        try:
            item = pa.array([self.token], kind)
        except (pa.ArrowException, OverflowError):  # The column is too narrow, or has no items.
            item = pa.array([self.token])
            lists = over_items(lambda items: pa.array(items.to_pylist(), item.type), lists)
        return _lists.insert(lists, item, front=self.begin)


class VocabTransform(Transform):
    """Replaces tokens with their indices in a `Vocab`."""

    def __init__(self, vocab: Vocab) -> None:
        super().__init__()
        if not isinstance(vocab, Vocab):
            raise AssertionError(f"Expected a Vocab, not {vocab!r:.80}. See vocab and load_vocab.")
        self.vocab = vocab

    def forward(self, input: Any) -> Any:
        """Look up a list of tokens, or each list of a batch."""
        vocab = self.vocab
        if type(vocab) is Vocab and type(input) is list and set(map(type, input)) == {list}:
            with suppress(KeyError, TypeError):  # Tokens that are all known need no other check.
                known = vocab._indices.__getitem__
                return [list(map(known, row)) for row in input]
        look_up = vocab.lookup_indices
        return list(map(look_up, input)) if is_batch(input, str) else look_up(input)

    def map_column(self, column: pa.Array) -> pa.Array:
        """Look up every row of an Arrow column."""
        return over_lists(partial(over_items, self._indices), column, str)

    def _indices(self, tokens: pa.Array) -> pa.Array:
        if len(tokens) < _FEW_TOKENS:
            return pa.array(self.vocab.lookup_indices(tokens.to_pylist()), pa.int64())
        if type(self.vocab) is Vocab and 2 * len(tokens) > len(self.vocab):
            found = pc.index_in(tokens, self.vocab._as_array()).cast(pa.int64())
            if not (found := found.fill_null(self.vocab.get_default_index())).null_count:
                return found
        coded = tokens.dictionary_encode()
        indices = self.vocab.lookup_indices(coded.dictionary.to_pylist())
        return pa.array(indices, pa.int64()).take(coded.indices)


class LabelToIndex(Transform):
    """Replaces labels with their positions in a list, or in a file with one label per line."""

    def __init__(
        self,
        label_names: list[str] | None = None,
        label_path: str | os.PathLike[str] | None = None,
        sort_names: bool = False,
    ) -> None:
        super().__init__()
        if bool(label_names) == bool(label_path):
            raise AssertionError("Pass exactly one of label_names and label_path.")
        lines = _files.read_lines(label_path) if label_path else []
        names = label_names or [line.strip() for line in lines if line.strip()]
        self._labels = Vocab(sorted(names) if sort_names else names)

    @property
    def label_names(self) -> list[str]:
        """The labels, in the order of their indices."""
        return self._labels.get_itos()

    def forward(self, input: Any) -> Any:
        """Look up one label or a list of labels."""
        indices = self._labels.lookup_indices(texts_of(input))
        return indices[0] if isinstance(input, str) else indices


class StrToIntTransform(Transform):
    """Parses tokens as integers."""

    def forward(self, input: Any) -> Any:
        """Parse a list of tokens, or each list of a batch."""
        return _functional.str_to_int(input)


class ToTensor(Transform):
    """Makes a tensor, padding the rows of a batch on the right if a value is given."""

    def __init__(self, padding_value: int | None = None, dtype: torch.dtype = torch.long) -> None:
        super().__init__()
        self.padding_value = padding_value
        self.dtype = dtype

    def forward(self, input: Any) -> torch.Tensor:
        """Convert a list of ids, or a batch of such lists."""
        return _functional.to_tensor(input, self.padding_value, self.dtype)


class PadTransform(Transform):
    """Pads a tensor's last dimension on the right to `max_length`. It never cuts."""

    def __init__(self, max_length: int, pad_value: int) -> None:
        super().__init__()
        self.max_length = max_length
        self.pad_value = pad_value

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Pad one row or a batch."""
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"PadTransform takes a tensor, not {x!r:.80}. Put ToTensor before it.")
        missing = self.max_length - x.size(-1)
        return torch.nn.functional.pad(x, (0, missing), value=self.pad_value) if missing > 0 else x


class MaskTransform(Transform):
    """Hides tokens for masked language modelling.

    Each token other than padding (and BOS, unless `mask_bos`) is chosen with probability
    `mask_prob`. Of those, a share `mask_mask_prob` becomes `mask_idx`, a share `rand_mask_prob`
    becomes a random id, and the rest stay. If none is chosen, the very first token is, so that
    the loss is never a mean of nothing.
    """

    mask_mask_prob = 0.8
    rand_mask_prob = 0.1

    def __init__(
        self,
        vocab_len: int,
        mask_idx: int,
        bos_idx: int,
        pad_idx: int,
        mask_bos: bool = False,
        mask_prob: float = 0.15,
    ) -> None:
        super().__init__()
        self.vocab_len = vocab_len
        self.mask_idx = mask_idx
        self.bos_idx = bos_idx
        self.pad_idx = pad_idx
        self.mask_bos = mask_bos
        self.mask_prob = mask_prob

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the changed tokens, the chosen ones' true ids, and an int32 mask of those."""
        choice, fate = torch.rand((2, *tokens.shape), device=tokens.device)
        chosen = (choice < self.mask_prob) & (tokens != self.pad_idx)
        if not self.mask_bos:
            chosen &= tokens != self.bos_idx
        if chosen.numel() and not chosen.any():
            chosen[(0,) * chosen.dim()] = True
        noise = torch.randint_like(tokens, self.vocab_len)
        hidden = torch.where(fate < self.mask_mask_prob, self.mask_idx, noise)
        changed = chosen & (fate < self.mask_mask_prob + self.rand_mask_prob)
        return torch.where(changed, hidden, tokens), tokens[chosen], chosen.int()
