import json
from itertools import islice

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from resuming import check_resumes, plain, stored

import feedline as fl

ROWS = 30
pytestmark = pytest.mark.filterwarnings("ignore:The state_dict.. of")


def table():
    return datasets.Dataset.from_dict({"n": range(ROWS), "text": list(map(str, range(ROWS)))})


def stream(shards=4):
    return table().to_iterable_dataset(num_shards=shards)


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


STREAMS = {
    "plain": stream,
    "shuffled": lambda: stream().shuffle(seed=1, buffer_size=6),
    "mapped in batches": lambda: stream().map(dict, batched=True, batch_size=7),
    "as tensors": lambda: stream().with_format("torch"),
    "one shard": lambda: stream(1),
}


@pytest.mark.parametrize("workers", [0, 2])
def test_an_indexed_dataset_gives_torchs_batches(workers):
    def batches(kind):
        generator = torch.Generator().manual_seed(0)
        return plain(list(kind(table(), 4, True, num_workers=workers, generator=generator)))

    assert batches(fl.DataLoader) == batches(torch.utils.data.DataLoader)


def test_an_indexed_dataset_is_read_a_batch_at_a_time():
    sized = table().with_transform(lambda rows: {"n": [len(rows["n"])] * len(rows["n"])})
    assert numbers(fl.DataLoader(sized, 8)) == [8] * 24 + [6] * 6


def test_an_indexed_dataset_resumes():
    assert len(check_resumes(table, batch_size=4, shuffle=True)) == 8


def test_an_indexed_dataset_resumes_as_a_pipe():
    assert len(check_resumes(lambda: fl.pipe(table()).shuffle().batch(4).collate())) == 8


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_resumes_as_a_pipe(kind):
    batches = check_resumes(lambda: fl.pipe(STREAMS[kind]()).batch(4).collate())
    assert sorted(n for batch in batches for n in batch["n"][1]) == list(range(ROWS))


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize(("saved_on", "loaded_on"), [(0, 2), (2, 0), (2, 3)])
def test_a_stream_resumes_in_its_second_epoch_on_other_workers(kind, saved_on, loaded_on):
    first = fl.DataLoader(STREAMS[kind](), 4, num_workers=saved_on, seed=0)
    assert sorted(numbers(first)) == list(range(ROWS))
    batches = iter(first)
    seen = numbers(islice(batches, 3))
    second = fl.DataLoader(STREAMS[kind](), 4, num_workers=loaded_on, seed=0)
    second.load_state_dict(stored(first.state_dict()))
    rest = numbers(batches)
    assert sorted(seen + rest) == list(range(ROWS))
    assert (numbers(second), numbers(second)) == (rest, numbers(first))


def test_a_restored_position_applies_to_one_pass_only():
    first, second = fl.DataLoader(stream(), 4), fl.DataLoader(dataset := stream(), 4)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert numbers(second) == list(range(4, ROWS))
    assert len(list(dataset)) == ROWS


def test_replaying_a_shuffle_buffer_says_how_to_avoid_it():
    first, second = (fl.DataLoader(STREAMS["shuffled"](), 4) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match=r"shuffle buffer.*fl\.pipe\(dataset\)\.shuffle"):
        assert len(numbers(second)) == ROWS - 4


@pytest.mark.parametrize("persistent", [False, True])
def test_epochs_are_those_of_set_epoch_whether_or_not_it_is_called(persistent):
    def epochs(kind, calls):
        dataset = STREAMS["shuffled"]()
        loader = kind(dataset, 4, num_workers=2, persistent_workers=persistent)
        return [(calls and dataset.set_epoch(epoch)) or numbers(loader) for epoch in range(3)]

    expected = epochs(torch.utils.data.DataLoader, calls=True)
    assert epochs(fl.DataLoader, calls=True) == epochs(fl.DataLoader, calls=False) == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("shards", [3, 4])
def test_a_stream_split_by_node_gives_each_row_once_and_is_not_split_again(shards, piped):
    def share(rank):
        dataset = split_dataset_by_node(stream(shards), rank, 2)
        return fl.pipe(dataset) if piped else dataset

    ranks = [numbers(fl.DataLoader(share(rank), 4, num_workers=2)) for rank in range(2)]
    assert sorted(ranks[0] + ranks[1]) == list(range(ROWS))
    with pytest.raises(ValueError, match="already gives each rank its own share"):
        iter(fl.DataLoader(share(0), 4, shard=(0, 2)))


def test_streamed_files_are_split_by_the_loader(tmp_path):
    for part in range(3):
        lines = (json.dumps({"n": n}) for n in range(part, ROWS, 3))
        (tmp_path / f"{part}.jsonl").write_text("\n".join(lines))
    files = sorted(map(str, tmp_path.glob("*.jsonl")))
    streamed = datasets.IterableDataset.from_json(files, cache_dir=str(tmp_path / "cache"))
    options = {"num_workers": 2, "uneven": "allow"}
    ranks = [numbers(fl.DataLoader(streamed, 4, shard=(rank, 2), **options)) for rank in range(2)]
    assert sorted(ranks[0] + ranks[1]) == list(range(ROWS))
    assert len(check_resumes(lambda: fl.pipe(streamed).batch(4).collate())) == 8
