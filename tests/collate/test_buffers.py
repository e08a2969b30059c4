import threading
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch
from collated import assert_same, assert_same_outcome, recorded_allocations

from feedline._collate import LARGE, Collation, default_collate, gatherer, use_allocator

SIZE = 40_000
Pair = namedtuple("Pair", "image label")


@dataclass
class Photo:
    image: object
    label: int


def ramp(start, dtype=torch.float32):
    return (torch.arange(SIZE) + start).to(dtype)


BUILDERS = {
    "tensors": lambda: default_collate([ramp(0), ramp(1)]),
    "bfloat16": lambda: default_collate([ramp(0, torch.bfloat16)] * 2),
    "promoted": lambda: default_collate([ramp(0), ramp(1, torch.float64)]),
    "arrays": lambda: default_collate([ramp(0).numpy(), ramp(1).numpy()]),
    "numbers": lambda: default_collate(list(range(SIZE))),
    "padded lists": lambda: Collation(pad=0)([[1] * SIZE, [2]]),
    "padded tensors": lambda: Collation(pad=0)([ramp(0), ramp(1)[:5]]),
    "stream": lambda: Collation().stream(iter([ramp(0), ramp(1)]), 2),
    "gather": lambda: gatherer(torch.stack([ramp(0), ramp(1)]))(np.array([1, -2])),
    "strided gather": lambda: gatherer(np.eye(SIZE, 2).T)(np.array([1, 0])),
    "concatenated gather": lambda: gatherer(torch.utils.data.ConcatDataset([ramp(0)[None]] * 2))(
        np.array([1, 0])
    ),
    "cut": lambda: next(Collation().cut(pa.table({"a": np.arange(SIZE)}), [SIZE]))["a"],
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_large_batch_is_the_allocators_block_and_keeps_it_alive(name):
    expected = BUILDERS[name]()
    with recorded_allocations() as blocks:
        batch = BUILDERS[name]()
    assert_same(batch, expected)
    assert [(x.ctypes.data, x.nbytes) for x in blocks] == [(batch.data_ptr(), batch.nbytes)]
    block, view = weakref.ref(blocks.pop()), batch.detach()[1:]
    del batch
    assert block() is not None
    del view
    assert block() is None


def test_the_allocator_serves_only_large_buffers_of_its_own_thread():
    with recorded_allocations() as blocks:
        default_collate([np.zeros(LARGE - 1, np.uint8)])
        thread = threading.Thread(target=BUILDERS["tensors"])
        thread.start()
        thread.join()
        assert not blocks
        default_collate([np.zeros(LARGE, np.uint8)])
        assert len(blocks) == 1
    assert use_allocator(None) is None


@pytest.mark.parametrize("convert", [torch.clone, lambda x: x.numpy().copy()])
@pytest.mark.parametrize(
    "wrap", [lambda x, i: x, lambda x, i: (x, i), lambda x, i: {"a": [i, {"b": x}]}, Pair, Photo]
)
@pytest.mark.parametrize("count", [4, 6])
def test_streamed_samples_are_dropped_as_they_come(convert, wrap, count):
    made = []

    def sample(i):
        assert all(ref() is None for ref in made)
        value = convert(ramp(i))
        made.append(weakref.ref(value))
        return wrap(value, i)

    collation = Collation(lenient=True)
    expected = collation([wrap(convert(ramp(i)), i) for i in range(4)])
    assert_same(collation.stream(map(sample, range(4)), count), expected)


@pytest.mark.parametrize(
    "odd",
    [
        {"x": ramp(0, torch.float64)},
        {"x": ramp(0).requires_grad_()},
        {"x": ramp(0).numpy()},
        {"x": torch.ones(1)},
        {"x": None},
        {"y": 1},
        None,
    ],
    ids=["dtype", "grad", "array", "shape", "none", "key", "no dict"],
)
@pytest.mark.parametrize("options", [{}, {"lenient": True}, {"pad": {"x": 0}}, {"keep": ["x"]}])
def test_an_odd_sample_in_a_stream_ends_as_in_a_list(odd, options):
    first = ramp(1)
    samples = [{"x": first}, odd, {"x": ramp(2)}]
    collation = Collation(**options)
    assert_same_outcome(lambda: collation.stream(iter(samples), 3), lambda: collation(samples))
    assert samples[0]["x"] is first


@pytest.mark.parametrize("first", [1, ramp(0)], ids=["small", "large"])
def test_the_iterators_error_passes_through_untouched(first):
    error = KeyError("mine")

    def samples():
        yield first
        raise error

    with pytest.raises(KeyError) as caught:
        Collation().stream(samples(), 2)
    assert caught.value is error
    assert not hasattr(error, "__notes__")
