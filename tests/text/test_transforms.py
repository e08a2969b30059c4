import pickle
import random

import pyarrow as pa
import pytest
import torch

from feedline import text
from feedline.text import functional, transforms

LETTERS = text.Vocab("abcdef", default_index=9)


def test_to_tensor_pads_on_the_right():
    assert text.ToTensor(1)([[5, 6], [], [7]]).tolist() == [[5, 6], [1, 1], [7, 1]]
    assert text.to_tensor([[1], [2]]).dtype == torch.int64
    assert text.to_tensor([[]], 1).shape == (1, 0)
    assert text.to_tensor([1, 2], 0, torch.int32).dtype == torch.int32
    with pytest.raises(ValueError):
        text.to_tensor([[1], [1, 2]])
    with pytest.raises(ValueError, match="fit"):
        text.to_tensor([[70_000]], dtype=torch.int16)


def test_functions_take_one_list_or_a_batch_and_leave_it_alone():
    batch = [["1", "2", "3"], []]
    assert functional.truncate(batch, 2) == [["1", "2"], []]
    assert functional.add_token(batch, "0") == [["0", "1", "2", "3"], ["0"]]
    assert functional.add_token([1], 2, begin=False) == [1, 2]
    assert transforms.StrToIntTransform()(batch) == [[1, 2, 3], []]
    assert functional.str_to_int(batch[0]) == [1, 2, 3]
    assert batch == [["1", "2", "3"], []]


@pytest.mark.parametrize(
    ("transform", "value"),
    [
        (text.Truncate(1), "abc"),
        (text.Truncate(1), [1.0]),
        (text.Truncate(1), [1, "a"]),
        (text.AddToken(1), ["a"]),
        (text.AddToken(1), [[1], 2]),
        (text.AddToken("a"), [[], [1]]),
        (text.ToTensor(), [1.5]),
        (text.StrToIntTransform(), [1]),
        (text.VocabTransform(LETTERS), "a"),
        (text.LabelToIndex(["a"]), 0),
    ],
)
def test_other_input_is_a_type_error(transform, value):
    with pytest.raises(TypeError, match="Input type not supported"):
        transform(value)


@pytest.mark.parametrize("rows", [0, 3, 500])
@pytest.mark.parametrize(
    ("transform", "items"),
    [
        (text.Truncate(3), range(9)),
        (text.Truncate(0), "abc"),
        (text.Truncate(-2), "abc"),
        (text.AddToken(7), range(9)),
        (text.AddToken("z", begin=False), "abc"),
        (text.VocabTransform(LETTERS), "abcxyz"),
        (text.Sequential(text.Truncate(2), text.VocabTransform(LETTERS), text.AddToken(0)), "abx"),
    ],
)
def test_column_form_equals_the_rows(transform, items, rows):
    rng = random.Random(rows)
    lists = [rng.choices(items, k=rng.randrange(7)) for _ in range(rows + 2)]
    transform = pickle.loads(pickle.dumps(transform))
    large = pa.large_list(pa.array(items).type)
    batches = [[row, row[1:]] for row in lists]
    for column in (pa.array(lists)[2:], pa.array(lists, large), pa.array([[]]), pa.array(batches)):
        assert transform.map_column(column).to_pylist() == list(map(transform, column.to_pylist()))


@pytest.mark.parametrize("column", [[[1], None], [[1, None]], [["a"]], [[0.5]], [1]])
def test_column_form_refuses_what_the_rows_refuse(column):
    with pytest.raises(TypeError, match="not supported"):
        text.AddToken(0).map_column(pa.array(column))


def test_adding_a_token_widens_a_narrow_column():
    column = pa.array([[1]], pa.list_(pa.int8()))
    assert text.AddToken(300).map_column(column).to_pylist() == [[300, 1]]


def test_changing_the_rows_drops_the_column_form():
    class Tail(text.Truncate):
        def forward(self, input):
            return input[-self.max_seq_len :]

    assert Tail(1).map_column is None
    assert text.Sequential(text.Truncate(2), Tail(1)).map_column is None
    assert text.Sequential(text.Truncate(2), text.ToTensor()).map_column is None


def test_labels_come_from_a_list_or_a_file(tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfpos\r\n\r\nneg \r\n")
    labels = text.LabelToIndex(label_path=tmp_path / "labels.txt", sort_names=True)
    assert labels.label_names == ["neg", "pos"]
    assert (labels("pos"), text.LabelToIndex(["b", "a"])(["a", "b"])) == (1, [1, 0])
    with pytest.raises(RuntimeError, match="other not found"):
        labels("other")
    with pytest.raises(AssertionError, match="exactly one"):
        text.LabelToIndex()


def test_padding_never_cuts():
    pad = text.PadTransform(3, 9)
    assert pad(torch.tensor([[1], [2]])).tolist() == [[1, 9, 9], [2, 9, 9]]
    assert pad(torch.arange(4)).tolist() == [0, 1, 2, 3]


def test_masking_is_80_10_10_and_spares_padding_and_bos():
    torch.manual_seed(0)
    tokens = torch.full((1000, 100), 500)
    tokens[:, 0], tokens[:, 80:] = 0, 1
    masked, targets, mask = text.MaskTransform(1000, 999, bos_idx=0, pad_idx=1)(tokens)
    chosen = mask.bool()
    assert mask.dtype == torch.int32
    assert targets.tolist() == [500] * mask.sum()
    assert torch.equal(masked[~chosen], tokens[~chosen])
    assert chosen[:, 1:80].float().mean() == pytest.approx(0.15, abs=0.01)
    assert (masked[chosen] == 999).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (masked[chosen] == 500).float().mean() == pytest.approx(0.1, abs=0.02)


def test_masking_reads_the_class_shares_and_always_has_a_target(monkeypatch):
    monkeypatch.setattr(text.MaskTransform, "mask_mask_prob", 1.0)
    tokens = torch.tensor([[6, 0, 4]])
    assert text.MaskTransform(7, 5, 6, 4, True, 1.0)(tokens)[0].tolist() == [[5, 5, 4]]
    assert text.MaskTransform(7, 5, 6, 4, False, 0.0)(tokens)[0].tolist() == [[5, 0, 4]]
