import copy
import pickle
from collections import namedtuple

import pyarrow as pa
import pytest
import torch

from feedline.frame import DataFrame, PadSequence, dataframe
from feedline.frame import dtypes as dt

ROWS = [(1, "a"), (2, "b"), (3, "c")]
DTYPE = dt.Struct([dt.Field("n", dt.int64), dt.Field("s", dt.string)])


def example():
    return dataframe(ROWS, columns=["n", "s"])


def test_every_form_of_input_gives_the_same_frame():
    by_name = {"n": [1, 2, 3], "s": ["a", "b", "c"]}
    for frame in (
        example(),
        dataframe(iter(ROWS), DTYPE),
        dataframe(by_name),
        dataframe([{"s": s, "n": n, "other": 0} for n, s in ROWS], columns=["n", "s"]),
        dataframe(map(namedtuple("Row", "n s")._make, ROWS)),
        dataframe(pa.table(by_name)),
    ):
        assert (list(frame), frame.dtype, len(frame)) == (ROWS, DTYPE, 3)
        assert frame.to_arrow().to_pydict() == by_name
    assert (len(dataframe(DTYPE)), dataframe(DTYPE).dtype) == (0, DTYPE)


def test_a_key_that_only_later_rows_have_is_kept():
    assert list(dataframe([{"a": 1}, {"a": 2, "b": 3}])) == [(1, None), (2, 3)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: dataframe(ROWS), "need columns"),
        (lambda: dataframe([(1, 2), (1, 2, 3)], columns=["a", "b"]), "Row 1"),
        (lambda: dataframe(ROWS, columns=["a", "a"]), "distinct"),
        (lambda: dataframe({"a": [1], "b": [1, 2]}), "2 values"),
        (lambda: dataframe([{"a": 1}], columns=["b"]), "no column 'b'"),
        (lambda: dataframe({"a": [1, "x"]}), "column 'a'"),
        (lambda: example().drop(["x"]), "no column 'x'"),
        (lambda: example()["x"], "no column 'x'"),
        (lambda: example().to_tensor({"x": PadSequence()}), "no column 'x'"),
        (lambda: DataFrame.concat([example(), example().drop("n")]), "Cannot join"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


def test_assignment_changes_only_that_frame():
    frame = example()
    others = [frame[:], frame.drop([]), copy.copy(frame), dataframe(frame)]
    frame["n"] = frame["n"] * 2
    frame["new"] = [True] * 3
    assert (frame.columns, frame[0]) == (["n", "s", "new"], (2, "a", True))
    assert all(list(other) == ROWS for other in others)


def test_rows_are_picked_mapped_and_filled():
    frame = example()
    assert list(frame[frame["n"] > 1]) == list(frame[1:]) == ROWS[1:]
    assert list(frame.filter(lambda s: s != "b", columns=["s"])) == ROWS[::2]
    assert list(frame.map(lambda n, s: s * n)) == ["a", "bb", "ccc"]
    assert list(frame.transform(lambda df: df[["n"]] + df[["n"]])) == [(2,), (4,), (6,)]
    holes = dataframe({"a": [None, 1], "b": ["x", "y"]})
    assert list(holes.fill_null(0)) == list(holes.fill_null({"a": 0})) == [(0, "x"), (1, "y")]


def test_concat_undoes_slicing_and_widens_types():
    frame = example()
    assert list(DataFrame.concat([frame[:1], frame[1:1], frame[1:]])) == ROWS
    joined = DataFrame.concat(dataframe({"x": [value]}) for value in (1, None, 0.5))
    assert list(joined["x"]) == [1, None, 0.5]


def test_tensors_are_a_named_tuple_that_pickles():
    frame = dataframe({"labels": [0, 1], "tokens": [[5], [6, 7]], "a name": ["x", "y"]})
    frame = pickle.loads(pickle.dumps(frame))
    batch = pickle.loads(pickle.dumps(frame.to_tensor({"tokens": PadSequence(padding_value=1)})))
    assert batch._fields[:2] == ("labels", "tokens")
    assert torch.equal(batch.labels, torch.tensor([0, 1]))
    assert (batch.tokens.tolist(), batch[2]) == ([[5, 1], [6, 7]], ["x", "y"])
