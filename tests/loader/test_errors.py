"""Failing samples are named, or skipped when that is asked for."""

import subprocess
import threading
import traceback

import pytest
import torch
from resuming import check_resumes
from samples import Calls, flat

import feedline as fl

BAD = {13, 14, 50}


def fussy(index):
    if index in BAD:
        raise KeyError(f"no good {index}")
    return index


class Picky(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}: {detail}")
        self.code, self.lock = code, threading.Lock()


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "thread"}]
)
def test_an_error_comes_in_its_turn_and_iteration_goes_on(options):
    batches = iter(fl.DataLoader(Calls(20, fussy), 4, **options))
    assert flat(next(batches) for _ in range(3)) == list(range(12))
    with pytest.raises(KeyError, match=r"(?s)no good 13.*sample 13 in read\(Calls\)") as caught:
        next(batches)
    assert not options or "in fussy" in str(caught.value)
    assert flat(batches) == [16, 17, 18, 19]


def test_an_error_keeps_a_type_that_pickle_cannot_rebuild():
    class Local(Picky):
        pass

    def fail(_):
        raise Local(7, detail="odd")

    with pytest.raises(Local, match="code 7: odd") as caught:
        list(fl.DataLoader(Calls(1, fail), num_workers=1))
    assert caught.value.code == 7


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_that_writes_its_own_message_names_the_sample_in_its_traceback(workers):
    def convert(index):
        raise subprocess.CalledProcessError(1, "ffmpeg")

    with pytest.raises(subprocess.CalledProcessError, match="ffmpeg") as caught:
        list(fl.DataLoader(Calls(1, convert), num_workers=workers))
    printed = "".join(traceback.format_exception(caught.value))
    assert "Raised for sample 0 in read(Calls)" in printed and "in convert" in printed


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_does_not_end_the_epoch_silently(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(fl.DataLoader(Calls(3, lambda _: next(iter(()))), num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_ragged_batch_names_field_and_samples(workers):
    dataset = Calls(10, lambda i: {"boxes": torch.zeros(3 if i == 7 else 2, 4)})
    with pytest.raises(RuntimeError, match=r'"boxes".*sample 7'):
        list(fl.DataLoader(dataset, 5, num_workers=workers, on_error="skip"))


def test_a_batched_read_names_the_one_bad_key():
    class Batched(Calls):
        def __getitems__(self, keys):
            return [fussy(key) for key in keys]

    with pytest.raises(KeyError, match="sample 13"):
        list(fl.DataLoader(Batched(20), 8))
    assert len(flat(fl.DataLoader(Batched(20), 8, on_error="skip"))) == 18


def test_an_error_in_worker_init_fn_keeps_its_type():
    with pytest.raises(ZeroDivisionError):
        list(fl.DataLoader(Calls(3), num_workers=1, worker_init_fn=lambda worker: 1 / worker))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pipe_names_the_stage_and_keeps_its_state(workers):
    def make(fn):
        return fl.pipe(range(30)).filter(lambda x: x > 2).map(fn).batch(4)

    fussy_fn, seen = lambda x: fussy(x), []
    loader = fl.DataLoader(make(fussy_fn), num_workers=workers)
    with pytest.raises(KeyError, match=r"sample 13 in map\(<lambda>\)"):
        seen.extend(loader)
    repaired = fl.DataLoader(make(lambda x: x))
    repaired.load_state_dict(loader.state_dict())
    assert flat([*seen, *repaired]) == list(range(3, 30))


SKIPPING = {
    "dataset": lambda: (Calls(100, fussy), 2),
    "indexed": lambda: (fl.pipe(range(100)).map(fussy).batch(2).collate(), None),
    "stream": lambda: (fl.pipe(lambda: iter(range(100))).map(fussy).batch(2), None),
    "concurrent": lambda: (fl.pipe(range(100)).map(fussy, concurrency=3).batch(2), None),
    "lanes": lambda: (fl.pipe(range(100)).sharding_filter().map(fussy), 2),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", SKIPPING)
def test_skipped_samples_are_logged_listed_and_bounded(kind, workers, caplog):
    options = {"num_workers": workers, "on_error": "skip"}
    loader = fl.DataLoader(*SKIPPING[kind](), max_errors=3, **options)
    for _ in range(2):
        assert sorted(flat(loader)) == sorted(set(range(100)) - BAD)
        assert sorted(failure.key for failure in loader.errors) == sorted(BAD)
    assert len(caplog.records) == 6
    with pytest.raises(KeyError, match="max_errors=2"):
        list(fl.DataLoader(*SKIPPING[kind](), max_errors=2, **options))


@pytest.mark.parametrize("kind", ["dataset", "indexed", "stream"])
def test_skipping_survives_a_resume(kind):
    source, size = SKIPPING[kind]()
    check_resumes(lambda: source, most=12, batch_size=size, on_error="skip", max_errors=2)
    loader, resumed = (fl.DataLoader(source, size, on_error="skip") for _ in range(2))
    batches = iter(loader)
    for _ in range(10):
        next(batches)
    resumed.load_state_dict(loader.state_dict())
    list(resumed)
    assert [failure.key for failure in resumed.errors] == sorted(BAD)


def test_an_open_file_cannot_cross_processes():
    pipe = fl.pipe([__file__]).map(open)
    with pytest.raises(TypeError, match=r"map\(open\).*open file"):
        list(fl.DataLoader(pipe, None, num_workers=1))


def test_an_unknown_column_is_named_with_its_stage():
    with pytest.raises(KeyError, match=r"(?s)txet.*map\(len\)"):
        list(fl.DataLoader(fl.pipe([{"text": "a"}]).map(len, input_col="txet")))
