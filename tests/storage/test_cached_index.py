import io
import multiprocessing
import os
import sys
import time

import numpy as np
import psutil
import pytest

from feedline._sources import index
from feedline._sources.index import cache_folder, cached_index
from feedline._sources.storage import find_files


@pytest.fixture
def file(tmp_path):
    (tmp_path / "[red]data").write_bytes(b"abc")
    return find_files(tmp_path)[0]


def never(progress):
    raise AssertionError("built again")


@pytest.mark.parametrize("shape", [(0,), (3, 2), (100_000,)])
def test_an_index_is_reused_and_holds_no_descriptor(file, shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    cached_index(file, "k", lambda progress: array.copy())
    before = psutil.Process().num_fds()
    kept = [cached_index(file, "k", never) for _ in range(20)]
    assert psutil.Process().num_fds() <= before
    assert np.array_equal(kept[0], array) and not kept[0].flags.writeable


def test_a_changed_file_or_a_damaged_index_is_indexed_again(file):
    def content():
        return cached_index(file, "k", lambda progress: np.frombuffer(file.read(), "u1")).tobytes()

    assert content() == b"abc"
    with open(file.local, "ab") as stream:
        stream.write(b"d")
    assert content() == b"abcd"
    (saved,) = cache_folder().rglob("*.npy")
    for size in (saved.stat().st_size - 1, 20, 0):
        os.truncate(saved, size)
        assert content() == b"abcd"


def test_ranks_build_an_index_once(file, tmp_path):
    def build(progress):
        (tmp_path / f"built-{os.getpid()}").touch()
        time.sleep(0.1)
        return np.arange(3)

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=cached_index, args=(file, "k", build)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert len(list(tmp_path.glob("built-*"))) == 1


def test_an_unwritable_cache_folder_costs_only_time(file, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", file.local)
    assert cached_index(file, "k", lambda progress: np.arange(3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("terminal", [True, False])
def test_slow_builds_show_progress_on_a_terminal(file, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(index, "_BAR_AFTER", 0)
    monkeypatch.setenv("TERM", "xterm")
    cached_index(file, "k", lambda progress: (progress(1), np.arange(3))[1])
    assert ("Indexing [red]data" in screen.getvalue()) == terminal
