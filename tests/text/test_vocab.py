import json
import os
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from tokenizing import BERT, GPT2, ROBERTA, hub_file

from feedline.text import Vocab, VocabTransform, build_vocab_from_iterator, load_vocab, vocab


def test_vocab_keeps_the_given_order():
    counts = {"b": 2, "rare": 1, "<s>": 5, "a": 3}
    assert vocab(counts, 2, ["<s>"]).get_itos() == ["<s>", "b", "a"]
    assert vocab(counts, 2, ["<s>"], special_first=False).get_stoi() == {"b": 0, "a": 1, "<s>": 2}
    assert "<s>" in counts


def test_built_vocab_is_by_count_then_token_and_fills_max_tokens():
    rows = [["c", "b", "<u>", "<u>", "<u>"], ["z", "z", "a"]]
    assert build_vocab_from_iterator(rows).get_itos() == ["<u>", "z", "a", "b", "c"]
    assert list(build_vocab_from_iterator(rows, 1, ["<u>"], max_tokens=3)) == ["<u>", "z", "a"]


def test_lookups_and_edits():
    table = Vocab("ac")
    table.insert_token("b", 1)
    table.append_token("d")
    assert table(["d", "c"]) == [3, 2]
    assert table.lookup_tokens([1, 0]) == ["b", "a"]
    assert (len(table), "b" in table, table.get_default_index()) == (4, True, None)
    table.set_default_index(0)
    assert (table["?"], table.lookup_indices(["?", "b"])) == (0, [0, 1])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda table: table["?"],
        lambda table: table(["a", "?"]),
        lambda table: table.lookup_token(-1),
        lambda table: table.lookup_tokens([2]),
        lambda table: table.append_token("a"),
        lambda table: table.insert_token("z", 3),
        lambda table: Vocab("aa"),
    ],
)
def test_mistakes_are_runtime_errors(mistake):
    with pytest.raises(RuntimeError):
        mistake(Vocab("ab"))


def test_reads_a_file_that_torchtext_saved():
    table = load_vocab(Path(__file__).parent / "data" / "saved_by_torchtext.pt")
    assert (table.get_itos(), table.get_default_index()) == (["<unk>", "b", "a", "c"], 0)


def test_pickled_code_does_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in (Trap(), {"weights": torch.zeros(1)}):
        torch.save(content, tmp_path / "vocab.pt")
        with pytest.raises(ValueError, match="not a Vocab"):
            load_vocab(tmp_path / "vocab.pt")
    assert not (tmp_path / "ran").exists()


def test_a_model_name_gives_the_table_from_gpt2_ids():
    gpt2, roberta = (
        json.loads(Path(hub_file(model, "vocab.json")).read_bytes()) for model in (GPT2, ROBERTA)
    )
    table = load_vocab(ROBERTA)
    assert table.get_stoi() == {str(gpt2.get(token, token)): i for token, i in roberta.items()}
    assert (len(table), table["unheard of"]) == (50265, 3)
    with pytest.raises(ValueError, match="from_pretrained"):
        load_vocab(BERT)


def test_a_long_column_follows_edits_and_the_default():
    table = Vocab(["a", "b"])
    look_up, column = VocabTransform(table).map_column, pa.array([["b", "c"]] * 1000)
    with pytest.raises(RuntimeError, match="Token c not found"):
        look_up(column)
    table.set_default_index(0)
    assert look_up(column).to_pylist() == [[1, 0]] * 1000
    table.insert_token("c", 1)
    assert look_up(column).to_pylist() == [[2, 1]] * 1000
