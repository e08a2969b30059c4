import pickle
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from resuming import check_resumes, run_ranks

import feedline as fl
from feedline.datapipes.iter import DataFrameMaker, IterableWrapper, ParquetDataFrameLoader
from feedline.frame import DataFrame
from feedline.frame import dtypes as dt

VALUES = dt.Struct([dt.Field("values", dt.int32)])


def described(frames):
    return [(frame.dtype, frame.to_pylist()) for frame in frames]


@pytest.mark.parametrize("source", [fl.pipe, IterableWrapper, lambda rows: fl.pipe(iter(rows))])
def test_rows_become_frames_of_a_size(source):
    rows = [(i,) for i in range(10)]
    frames = DataFrameMaker(source(rows), dataframe_size=4, dtype=VALUES)
    assert described(frames) == [(VALUES, rows[:4]), (VALUES, rows[4:8]), (VALUES, rows[8:])]


def test_frames_have_a_length_and_pickle_with_a_dtype_generator():
    frames = fl.pipe([(i,) for i in range(10)]).dataframe(4, dtype_generator=VALUES.with_null)
    assert len(frames) == 3
    assert next(iter(pickle.loads(pickle.dumps(frames)))).dtype.fields == VALUES.fields


@pytest.mark.parametrize("dtype", [None, dt.Struct([dt.Field("precise", dt.float64)])])
def test_frames_cut_from_a_table_equal_those_of_its_rows(tmp_path, dtype):
    columns = {
        "small": pa.array([1, 2, 3, 4, 5], pa.int8()),
        "precise": [0.1, 0.2, 0.3, 0.4, 0.5],
        "rare": [None, None, "a", None, "b"],
        "flag": [True, False, True, True, False],
        "lists": pa.array([[], [], [1], None, [2, None]], pa.list_(pa.int16())),
        "record": [{"a": i, "b": 2 * i} for i in range(5)],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    rows = fl.read_parquet(tmp_path / "a.parquet")
    expected = described(fl.pipe(list(rows)).dataframe(2, dtype))
    assert described(rows.dataframe(2, dtype)) == expected


def test_each_row_group_becomes_a_frame(tmp_path):
    for name in "ab":
        table = pa.table({"other": list("xyz"), "values": [1, 2, 3]})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=2)
    paths = IterableWrapper([str(tmp_path / "a.parquet"), tmp_path / "b.parquet"])
    groups = [(VALUES, [(1,), (2,)]), (VALUES, [(3,)])]
    assert described(ParquetDataFrameLoader(paths, VALUES)) == 2 * groups
    first = next(iter(paths.load_parquet_as_df(columns=["values", "other"], use_threads=True)))
    assert first.to_pylist() == [(1, "x"), (2, "y")]
    with pytest.raises(ValueError, match=r"a\.parquet has no column 'value'.*'values'"):
        list(paths.load_parquet_as_df(columns=["value"]))
    with pytest.raises(TypeError, match="valid length"):
        len(paths.load_parquet_as_df())


@pytest.fixture(params=["dataframe", "load_parquet_as_df"])
def batches(request, tmp_path):
    """Makes a pipe of 60 values, in frames of 10 that are cut into batches of 4."""
    paths = [str(tmp_path / f"{part}.parquet") for part in range(3)]
    for part, path in enumerate(paths):
        pq.write_table(pa.table({"values": range(20 * part, 20 * part + 20)}), path, 10)
    if request.param == "dataframe":
        return lambda: fl.read_parquet(paths).dataframe(10).rebatch(4)
    return lambda: fl.pipe(paths).load_parquet_as_df().rebatch(4)


def values(frame):
    return frame["values"].to_pylist()


def test_frames_cut_into_batches_resume_at_every_step(batches):
    assert check_resumes(batches, view=values) == [[*range(at, at + 4)] for at in range(0, 60, 4)]


def test_ranks_share_frames_and_resume_on_another_number(batches):
    before, state = run_ranks(batches, 3, steps=1)
    after, _ = run_ranks(batches, 2, state)
    seen = [value for rank in (*before, *after) for frame in rank for value in values(frame)]
    assert sorted(seen) == list(range(60))


def test_padding_rows_of_a_frame_are_marked():
    frames = fl.pipe([(i,) for i in range(7)]).dataframe(4, VALUES)
    ranks = [fl.DataLoader(frames, shard=(rank, 2)) for rank in range(2)]
    real = [value for rank in ranks for frame in rank for value in values(frame[: fl.valid(frame)])]
    assert sorted(real) == list(range(7))


@pytest.mark.parametrize("conversion", [None, {"values": lambda column: column.to_tensor()}])
def test_small_frames_go_to_a_worker_only_for_users_code(conversion):
    frames = fl.pipe([(i,) for i in range(10)]).dataframe(8, dtype=VALUES).rebatch(3)
    pipe = frames.map(partial(DataFrame.to_tensor, conversion=conversion))
    loader = fl.DataLoader(pipe, batch_size=None, num_workers=2)
    assert ("cheaper than" in loader.explain().steps[-1].why) == (conversion is None)
    assert [value for batch in loader for value in batch.values.tolist()] == list(range(10))
