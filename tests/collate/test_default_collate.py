import pickle
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from collated import assert_same, assert_same_outcome, examples
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data as upstream
from torch.utils.data._utils.collate import default_collate_fn_map as torch_map

from feedline._collate import (
    Collation,
    collate,
    default_collate,
    default_collate_fn_map,
    default_convert,
)

Pair = namedtuple("Pair", "left right")


class Tagged(torch.Tensor):
    pass


class Row(tuple):
    pass


class Label(int):
    pass


def array_maker(dtype, shape, form):
    def make(seed):
        values = (np.arange(int(np.prod(shape))) + seed).astype(dtype).reshape(shape)
        if form == "fortran":
            return values.copy(order="F")
        if form == "strided" and shape:
            return np.repeat(values, 2, -1)[..., ::2]
        if form == "flipped" and values.size and min(shape, default=0) > 1:
            return values[::-1]
        return np.ma.array(values) if form == "masked" else values

    return make


def tensor_maker(dtype, shape, form):
    def make(seed):
        values = (torch.arange(int(np.prod(shape))) + seed).to(dtype).reshape(shape)
        if form == "grad" and dtype.is_floating_point:
            return values.requires_grad_()
        if form == "transposed" and len(shape) == 2:
            return values.t().contiguous().t()
        if form == "sparse" and dtype is torch.float32:
            return values.to_sparse()
        return values.as_subclass(Tagged) if form == "subclass" else values

    return make


# (130, 130) takes most dtypes past the size at which the large-buffer code runs.
shapes = st.sampled_from([(), (0,), (3,), (3,), (3, 1), (2, 3), (3, 2), (2, 0), (130, 130)])
numpy_dtypes = ["?", "i1", "u1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", "c8", ">f4", "U2", "O"]
torch_dtypes = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.cfloat]
scalar_types = [int, float, bool, str, bytes, complex, Label, np.int32, np.int64, np.uint64]
scalar_types += [np.bool_, np.float16, np.float32, np.float64, np.complex64, np.str_]
leaves = st.one_of(
    st.builds(
        array_maker,
        st.sampled_from(numpy_dtypes),
        shapes,
        st.sampled_from(["plain", "plain", "fortran", "strided", "flipped", "masked"]),
    ),
    st.builds(
        tensor_maker,
        st.sampled_from(torch_dtypes),
        shapes,
        st.sampled_from(["plain", "plain", "grad", "transposed", "subclass", "sparse"]),
    ),
    st.sampled_from([*scalar_types, lambda seed: None, lambda seed: 2**63 - 2 + seed]),
)


def keyed(kind):
    return lambda items: kind({f"k{i}": item for i, item in enumerate(items)})


CONTAINERS = [list, tuple, Row, deque, UserList, lambda items: Pair(items[:1], tuple(items[1:]))]
CONTAINERS += map(keyed, [dict, OrderedDict, UserDict, MappingProxyType])
CONTAINERS += [keyed(lambda items: defaultdict(list, items))]
structures = st.recursive(
    leaves,
    lambda inner: st.builds(
        lambda build, makers: lambda seed: build([make(seed) for make in makers]),
        st.sampled_from(CONTAINERS),
        st.lists(inner, max_size=3),
    ),
    max_leaves=4,
)


def check(make_batch):
    for ours in (default_collate, Collation(), lambda b: Collation().stream(iter(b), len(b))):
        assert_same_outcome(
            lambda ours=ours: ours(make_batch()), lambda: upstream.default_collate(make_batch())
        )


@examples(400)
@given(structures, st.integers(1, 4))
def test_alike_samples_collate_as_in_torch(make, count):
    check(lambda: [make(seed) for seed in range(count)])


@examples(400)
@given(leaves, leaves, st.sampled_from(CONTAINERS))
def test_unlike_fields_promote_or_fail_as_in_torch(first, second, build):
    check(lambda: [build([make(i)]) for i, make in enumerate([first, first, second])])


@pytest.mark.parametrize("shape", [(), (3,), (130, 130)])
def test_every_pair_of_array_dtypes_promotes_as_in_torch(shape):
    for first in numpy_dtypes[:-2]:
        for second in numpy_dtypes[:-2]:
            batch = [np.ones(shape, first), np.ones(shape, second)]
            assert_same_outcome(
                lambda b=batch: default_collate(b), lambda b=batch: upstream.default_collate(b)
            )


def test_every_pair_of_scalar_types_promotes_as_in_torch():
    for first in scalar_types:
        for second in scalar_types:
            batch = [first(1), second(2)]
            assert_same_outcome(
                lambda b=batch: default_collate(b), lambda b=batch: upstream.default_collate(b)
            )


@pytest.mark.parametrize(
    "batch",
    [
        [],
        [(1, 2), (1,)],
        [(1, 2), None],
        [Pair(1, 2), (1,)],
        [{"a": 1}, None],
        [{"a": 1}, [1]],
        [{"a": 1, "b": 2}, {"a": 1}],
        [{"a": 1}, {"b": 1}],
        [np.zeros(2), [1, 2]],
        [np.zeros((2, 3)), np.zeros((3, 2))],
        [range(2), range(2)],
        np.ones((2, 3)),
    ],
    ids=repr,
)
def test_odd_batches_end_as_in_torch(batch):
    assert_same_outcome(lambda: default_collate(batch), lambda: upstream.default_collate(batch))


@examples(200)
@given(structures)
def test_default_convert_matches_torch(make):
    assert_same_outcome(lambda: default_convert(make(1)), lambda: upstream.default_convert(make(1)))


def test_a_batch_of_one_does_not_alias_its_sample():
    sample = np.zeros(3)
    default_collate([sample]).add_(1)
    assert not sample.any()


def test_handlers_added_to_either_map_apply_by_exact_type_then_subclass(monkeypatch):
    class Child(Row):
        pass

    monkeypatch.setitem(torch_map, Row, lambda batch, *, collate_fn_map: "row")
    assert default_collate([{"a": Child()}]) == {"a": "row"}
    monkeypatch.setitem(default_collate_fn_map, Child, lambda batch, *, collate_fn_map: "child")
    assert default_collate([(Child(), Row())]) == ["child", "row"]
    monkeypatch.setitem(torch_map, dict, lambda batch, *, collate_fn_map: "dict")
    assert default_collate([{}]) == "dict"


@pytest.mark.parametrize("size", [2, 100_000])
def test_a_replaced_tensor_handler_also_gets_arrays(monkeypatch, size):
    monkeypatch.setitem(torch_map, torch.Tensor, lambda batch, *, collate_fn_map: sum(batch))
    samples = [np.ones(size)] * 3
    expected = torch.full((size,), 3.0, dtype=torch.float64)
    assert_same(default_collate(samples), expected)
    assert_same(Collation().stream(iter(samples), 3), expected)


def test_collate_uses_only_the_given_map():
    def total(batch, *, collate_fn_map):
        return sum(batch)

    assert collate([(1, 2.0), (3, 4.0)], collate_fn_map={(int, float): total}) == [4, 6.0]
    with pytest.raises(TypeError):
        collate([1, 2])


@pytest.mark.parametrize("side", [4, 200])
def test_torchvision_tensors_collate_as_in_torch(side):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    check(lambda: [tv_tensors.Image(torch.full((3, side, side), i / 2)) for i in range(2)])


def test_errors_name_the_field_and_both_samples():
    samples = [{"target": {"boxes": torch.zeros(n, 4)}} for n in (7, 7, 3)]
    with pytest.raises(RuntimeError) as caught:
        Collation()(samples, names=[977, 5, 4812].__getitem__)
    assert str(caught.value) == (
        'Cannot collate "target"["boxes"]: sample 4812 has shape (3, 4) but sample 977 has (7, 4).'
        '\nPad it with .collate(pad={"boxes": 0}), or pass a collate_fn.'
    )


def test_a_missing_key_reads_plainly_after_pickling():
    with pytest.raises(KeyError) as caught:
        Collation()([{"a": 1, "b": 2}, {"a": 1}], names="xy".__getitem__)
    message = str(pickle.loads(pickle.dumps(caught.value)))
    assert message.startswith('Cannot collate "b": sample x has this key but sample y does not.\n')


def test_a_key_missing_from_the_first_sample_is_never_dropped_in_silence():
    samples = [{"a": 1}, {"a": 2, "b": 3}]
    with pytest.warns(UserWarning, match='"b" is left out'):
        assert_same(default_collate(samples), upstream.default_collate(samples))
    with pytest.raises(KeyError, match='"b"'):
        Collation(lenient=True)(samples)


def test_a_handlers_own_error_passes_through_with_the_field(monkeypatch):
    def fail(batch, *, collate_fn_map):
        raise ZeroDivisionError

    monkeypatch.setitem(torch_map, Row, fail)
    with pytest.raises(ZeroDivisionError) as caught:
        default_collate([{"a": Row()}])
    assert '"a"' in str(caught.value)
