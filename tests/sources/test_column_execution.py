import json
import sys

import pyarrow as pa
import pytest
from tabular import write

import feedline as fl
from feedline._pipes.column_forms import column_form


@pytest.mark.parametrize("strip", [str.strip, str.lstrip, str.rstrip])
def test_stripping_a_column_removes_what_python_does(strip):
    marks = [chr(code) for code in range(sys.maxunicode) if code < 0x4000 or chr(code).isspace()]
    texts = [f"{mark}a{mark}b{mark} " for mark in marks]
    assert column_form(strip)(pa.array(texts)).to_pylist() == list(map(strip, texts))


@pytest.mark.parametrize("odd", [None, 5])
def test_stripping_what_is_no_text_names_the_row(tmp_path, odd):
    path = write(tmp_path / "a.jsonl", "\n".join(json.dumps({"a": a}) for a in ("x ", odd)))
    with pytest.raises(TypeError, match=r"a\.jsonl, line 2"):
        list(fl.read_jsonl(path).map(str.strip, input_col="a"))


class Doubled:
    def __call__(self, number):
        raise AssertionError("A row was made.")

    def map_column(self, numbers):
        return pa.compute.multiply(numbers, 2)


@pytest.mark.parametrize(
    ("read", "text"),
    [(fl.read_csv, "a,b\n1, x\n2,y \n"), (fl.read_jsonl, '{"a":1,"b":" x"}\n{"a":2,"b":"y "}')],
)
def test_transforms_with_column_forms_never_see_a_row(tmp_path, read, text):
    rows = read(write(tmp_path / "rows", text)).map(str.strip, "b").map(Doubled(), "a", "c")
    (batch,) = rows.batch(2).collate()
    assert (batch["a"].tolist(), batch["b"], batch["c"].tolist()) == ([1, 2], ["x", "y"], [2, 4])
