import pickle
import tracemalloc
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pytest
import torch
from collated import assert_same, examples
from hypothesis import given
from hypothesis import strategies as st

from feedline._packed import PackedList

items = st.one_of(
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.tuples(st.text(), st.integers()),
    st.sampled_from(["\ud83d\ude00", "\0", None, True, np.str_("a"), bytearray(b"a"), Path("a")]),
)


@examples(100)
@given(st.lists(items, max_size=6), st.slices(8), st.sampled_from([2, 5]))
def test_it_reads_like_the_list(plain, part, protocol):
    packed = pickle.loads(pickle.dumps(PackedList(iter(plain)), protocol))
    assert isinstance(packed, Sequence)
    assert_same(list(packed), plain)
    assert_same([packed[np.int64(i)] for i in range(-len(plain), len(plain))], plain * 2)
    assert packed[part] == plain[part]
    assert plain == packed == PackedList(plain)
    assert packed != [*plain, 1]
    for index in (len(plain), -len(plain) - 1):
        with pytest.raises(IndexError):
            packed[index]


def test_it_is_read_only():
    packed = PackedList([[1]])
    packed[0].append(2)
    assert packed == [[1]]
    with pytest.raises(TypeError):
        packed[0] = 1
    with pytest.raises(TypeError, match="integers or slices"):
        packed["a"]


def test_the_repr_stays_short():
    assert repr(PackedList(["a"])) == "PackedList(['a'])"
    assert repr(PackedList(range(2006))) == "PackedList([0, 1, 2, 3, 4, 5, ... 2,000 more])"


def test_its_buffers_travel_out_of_band():
    buffers = []
    head = pickle.dumps(PackedList(map(str, range(1000))), 5, buffer_callback=buffers.append)
    assert len(head) < 500
    assert pickle.loads(head, buffers=[bytes(x) for x in buffers])[-1] == "999"


def test_building_needs_little_more_than_the_content():
    tracemalloc.start()
    PackedList(f"{i:040}" for i in range(20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 60


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_does_not_bring_its_whole_tensor(dtype):
    rows = list(torch.arange(50_000).reshape(50, -1).to(dtype))
    packed = PackedList(rows)
    assert_same(list(packed), rows)
    assert len(pickle.dumps(packed)) < 300_000
