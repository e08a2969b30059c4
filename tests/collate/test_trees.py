from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from collated import assert_same

from feedline._collate import count_rows, map_leaves, pin, to_numpy

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    content: object


def nest(leaf):
    return OrderedDict(a=(leaf, [leaf]), b=Pair(deque([leaf]), Box({"c": leaf})))


def test_containers_keep_their_types_and_the_original_is_untouched():
    batch = nest("x")
    assert_same(map_leaves(batch, str.upper), nest("X"))
    assert_same(batch, nest("x"))


def test_whatever_can_pin_itself_does_even_a_container():
    class Pinnable(dict):
        def pin_memory(self):
            return "pinned"

    assert_same(pin([nest(Pinnable(a=1)), "text", 3]), [nest("pinned"), "text", 3])


def test_tensors_become_arrays():
    batch = [nest(torch.ones(2, requires_grad=True)), ["a"]]
    assert_same(to_numpy(batch), [nest(np.ones(2, "f4")), ["a"]])
    with pytest.raises(TypeError, match=r"torch\.bfloat16"):
        to_numpy({"x": torch.ones(1).bfloat16()})


@pytest.mark.parametrize(
    ("batch", "rows"),
    [
        ([torch.ones(3, 2), torch.ones(5)], 3),
        ({"step": torch.tensor(1), "x": np.ones(4)}, 4),
        ({"text": ["a", "b"], "x": torch.ones(2)}, 2),
        ([(None, "b", "c"), torch.ones(3)], 3),
        (Box({"a": {}, "b": torch.ones(6)}), 6),
        (torch.tensor(1), 1),
        ("text", 1),
    ],
)
def test_rows_are_counted_by_the_first_field(batch, rows):
    assert count_rows(batch) == rows
