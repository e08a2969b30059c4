"""Every table reader under the loader: order, shuffling, ranks and resuming."""

import gzip
import io
import json
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from resuming import check_resumes, run_ranks
from tabular import write

import feedline as fl
from feedline._sources import blocks

ROWS = 101
KINDS = ["csv", "csv.gz", "jsonl", "jsonl.gz", "txt", "txt.gz", "npy", "npy.gz", "parquet", "pq"]


def content(kind, ids):
    data = io.BytesIO()
    if kind == "csv":
        data.write(("id,note\n" + "".join(f'{i},"a\n{i}"\n' for i in ids)).encode())
    elif kind == "jsonl":
        data.write("".join(json.dumps({"id": i, "note": f"a{i}"}) + "\n" for i in ids).encode())
    elif kind == "txt":
        data.write("".join(f"{i}\n" for i in ids).encode())
    elif kind == "npy":
        np.save(data, np.array(ids))
    else:
        pq.write_table(pa.table({"id": ids}), data, row_group_size=4)
    return data.getvalue()


@pytest.fixture(params=KINDS)
def read(request, tmp_path, monkeypatch):
    """Makes a pipe of ids from 0 on, in files that start at the given ones."""
    kind, _, packing = request.param.partition(".")
    if kind == "pq":  # Stands for Parquet that is larger than the cache.
        monkeypatch.setattr(blocks, "BLOCK", 32)
        monkeypatch.setattr(blocks, "WINDOW", 256)
    readers = {"csv": fl.read_csv, "jsonl": fl.read_jsonl, "txt": fl.read_text}
    reader = {**readers, "npy": fl.read_numpy}.get(kind, fl.read_parquet)

    def make(starts, shuffled):
        for start, stop in zip(starts, [*starts[1:], ROWS], strict=True):
            data = content(kind, list(range(start, stop)))
            path = tmp_path / f"{start:03}.{request.param}"
            write(path, gzip.compress(data) if packing else data)

        def pipe():
            rows = reader(tmp_path)
            return (rows.shuffle(buffer_size=20) if shuffled else rows).batch(8).collate()

        return pipe

    return make


def ids(batch):
    return list(map(int, next(iter(batch.values()))))


def flat(*ranks):
    return [i for batches in ranks for batch in batches for i in ids(batch)]


@pytest.mark.parametrize("shuffled", [False, True])
def test_rows_come_once_and_resume_at_every_step(read, shuffled):
    batches = check_resumes(read([0, 30, 37], shuffled), view=ids)
    seen = [i for batch in batches for i in batch]
    assert sorted(seen) == list(range(ROWS))
    assert (seen != sorted(seen)) == shuffled
    assert shuffled or list(map(len, batches)) == [8] * 12 + [5]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("starts", [[0], [0, 30, 37, 60, 90]], ids=["one file", "five files"])
def test_ranks_share_the_rows_and_resume_on_another_number(read, starts, shuffled):
    make = read(starts, shuffled)
    whole, _ = run_ranks(make, 3)
    assert sorted(flat(*whole)) == list(range(ROWS))
    assert all(whole)
    before, state = run_ranks(make, 3, steps=2)
    after, _ = run_ranks(make, 3, state)
    assert list(map(flat, before, after)) == list(map(flat, whole))
    after, _ = run_ranks(make, 2, state)
    assert sorted(flat(*before, *after)) == list(range(ROWS))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_ragged_row_is_named_or_skipped(tmp_path, name, workers):
    data = b"id,n\n0,1\n1,1\n2\n3,1\n4,1\n"
    path = write(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data)
    batches = fl.read_csv(path).batch(2).collate()
    with pytest.raises(ValueError, match=rf"{name}, line 4: the row has 1 fields"):
        list(fl.DataLoader(batches, num_workers=workers))
    loader = fl.DataLoader(batches, num_workers=workers, on_error="skip")
    assert flat(loader) == [0, 1, 3, 4]
    assert len(loader.errors) == 1


def test_batches_that_are_made_together_resume_one_by_one(tmp_path):
    path = write(tmp_path / "a.jsonl", content("jsonl", range(ROWS)))

    def make():
        return fl.read_jsonl(path).shuffle().map(str.strip, "note").batch(3).collate()

    batches = check_resumes(make, view=ids)
    assert sorted(i for batch in batches for i in batch) == list(range(ROWS))

    def filtered():
        return fl.read_jsonl(path).shuffle().filter(bool).batch(3).collate()

    for pipe in make, filtered:
        before, state = run_ranks(pipe, 3, steps=1)
        after, _ = run_ranks(pipe, 2, state)
        assert sorted(flat(*before, *after)) == list(range(ROWS))


def test_a_cycle_of_columns_gives_the_batches_of_its_rows(tmp_path):
    path = write(tmp_path / "a.parquet", content("parquet", range(ROWS)))
    rows = fl.read_parquet(path).shuffle().cycle(3).batch(8)
    by_column, by_row = (
        flat(fl.DataLoader(batches, seed=0))
        for batches in (rows.collate(), rows.collate(lambda batch: fl.default_collate(batch)))
    )
    assert by_column == by_row
    assert by_row[:ROWS] != by_row[ROWS : 2 * ROWS]


def with_worker(row):
    time.sleep(0.002)
    return row["id"], fl.get_worker_info().id


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_one_file_keeps_all_workers_busy_and_its_order(tmp_path, name, count):
    data = content("jsonl", range(400))
    path = write(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data)
    loader = fl.DataLoader(fl.read_jsonl(path).map(with_worker), None, num_workers=count)
    order, workers = zip(*loader, strict=True)
    assert (order, set(workers)) == (tuple(range(400)), set(range(count)))
