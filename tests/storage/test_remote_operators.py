import hashlib
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import requests
from archives import tar_bytes, write, zip_bytes
from filelock import FileLock

from feedline.datapipes.iter import (
    FSSpecFileLister,
    HttpReader,
    HuggingFaceHubReader,
    IterableWrapper,
    OnlineReader,
)

DATA = os.urandom(50_000)
MEMBERS = [("a.txt", b"1"), ("b.txt", b"2")]


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_processes(function, count):
    processes = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def cached_name(name):
    return f"cache/{os.path.basename(name)}"


def downloaded(url, **options):
    start = IterableWrapper([url]).on_disk_cache(cached_name, **options)
    return start.read_from_http().end_caching(same_filepath_fn=True)


@pytest.mark.parametrize("reader", [HttpReader, OnlineReader])
def test_a_download_survives_dropped_connections(web, reader):
    web.objects["a"], web.fault = DATA, lambda request: ("drop", 9_000)
    pipe = reader(IterableWrapper([f"{web.url}/a"]), headers={"X-Mine": "1"})
    assert len(pipe) == 1 and list(pipe.read_from_stream()) == [(f"{web.url}/a", DATA)]
    assert web.sent == len(DATA) and web.requests[-1][2]["X-Mine"] == "1"


def test_http_errors_raise_or_are_skipped(web):
    web.objects["a.zip"] = zip_bytes(MEMBERS)
    urls = IterableWrapper([f"{web.url}/missing?key=hunter2", f"{web.url}/a.zip"])
    with pytest.raises(requests.HTTPError, match=f"404.+{web.url}/missing") as caught:
        list(urls.read_from_http())
    assert caught.value.response.status_code == 404 and "hunter2" not in str(caught.value)
    with pytest.warns(UserWarning, match="404.+missing.+skipping"):
        members = list(urls.read_from_http(skip_on_error=True).load_from_zip().read_from_stream())
    assert members == [(f"{web.url}/a.zip/{name}", data) for name, data in MEMBERS]


def test_fsspec_round_trip(tmp_path, s3):
    texts = [("b.txt", "é\n"), ("a.txt", "1"), ("c.csv", "2"), ("sub/d.txt", "3")]
    for root, options in [
        (str(tmp_path), {}),
        (f"file://{tmp_path}/f", {}),
        (f"memory://{tmp_path.name}", {}),
        (f"{s3.url}/d", s3.options),
    ]:
        saved = IterableWrapper(texts).save_by_fsspec("w", f"{root}/{{}}".format, **options)
        assert list(saved) == [f"{root}/{name}" for name, _ in texts]
        entries = [f"{root}/{name}" for name in ("a.txt", "b.txt", "c.csv", "sub")]
        assert list(FSSpecFileLister(root, **options)) == entries
        listed = IterableWrapper([root]).list_files_by_fsspec("*.txt", **options)
        for for_open in (None, {"block_size": 1 << 20}):
            streams = listed.open_files_by_fsspec(kwargs_for_open=for_open, **options)
            assert [text for _, text in streams.read_from_stream()] == ["1", "é\n"]


def test_hugging_face_reader(tmp_path, monkeypatch):
    import datasets

    # Loading is the library's business and may go online; choosing options and split is ours.
    calls = []
    rows = datasets.Dataset.from_dict({"x": [1, 2]}).to_iterable_dataset()

    def load_dataset(**options):
        calls.append(options)
        return {"test": [], "train": rows}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert list(HuggingFaceHubReader("some/name", revision="r")) == [{"x": 1}, {"x": 2}]
    assert calls == [{"path": "some/name", "streaming": True, "revision": "r"}]


def test_many_processes_download_once(web):
    web.objects["a"], web.latency = DATA, 0.1
    pipe = downloaded(f"{web.url}/a")

    def check():
        assert [Path(path).read_bytes() for path in pipe] == [DATA]

    assert in_processes(check, 3) == [0, 0, 0]
    assert list(pipe) == ["cache/a"] and os.listdir("cache") == ["a"] and len(web.requests) == 1


def test_only_verified_files_are_kept_or_reused(web):
    web.objects["a"] = b"wrong"
    pipe = downloaded(f"{web.url}/a", hash_dict={"cache/a": hashlib.sha256(DATA).hexdigest()})
    with pytest.raises(RuntimeError, match="does not match"):
        list(pipe)
    assert not os.path.exists("cache/a")
    web.objects["a"] = DATA
    Path("cache/a").write_bytes(b"damaged")
    assert list(pipe) == list(pipe) == ["cache/a"] and Path("cache/a").read_bytes() == DATA
    assert len(web.requests) == 2
    list(downloaded(f"{web.url}/a", extra_check_fn=lambda path: False))
    assert len(web.requests) == 3


@pytest.mark.parametrize("marker", ["cache/a.txt", "cache", "cache/unrelated"])
def test_a_killed_extraction_is_redone(web, marker):
    web.objects["x.tar"] = tar_bytes(MEMBERS)
    parent, seen = os.getpid(), []

    def die_halfway(item):
        if item[0].endswith("b.txt") and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        seen.append(item[0])
        return item

    archive = downloaded(f"{web.url}/x.tar").on_disk_cache(lambda path: marker)
    pipe = archive.open_files("b").load_from_tar().map(die_halfway).end_caching("wb", cached_name)
    assert in_processes(lambda: list(pipe), 1) == [-signal.SIGKILL]
    assert list(pipe) == list(pipe) == ["cache/a.txt", "cache/b.txt"] and len(seen) == 2
    os.unlink("cache/b.txt")
    assert [data for _, data in pipe.open_files("b").read_from_stream()] == [b"1", b"2"]


def test_cached_and_fresh_items_keep_their_order(tmp_path):
    write(tmp_path, {"b": b"old"})
    start = IterableWrapper(["a", "b", "c"]).on_disk_cache()
    pipe = start.map(lambda name: (name, "new")).end_caching("t", skip_read=True)
    texts = list(pipe.open_files().read_from_stream())
    assert texts == [("a", "new"), ("b", "old"), ("c", "new")]


def test_waiting_for_another_writer_is_bounded():
    pipe = IterableWrapper(["a"]).on_disk_cache().map(time.sleep).end_caching(timeout=0.05)
    with FileLock(".a.feedline-lock"), pytest.raises(TimeoutError, match="timeout"):
        list(pipe)


def test_the_two_ends_must_match():
    start = IterableWrapper(["a"]).on_disk_cache()
    with pytest.raises(RuntimeError, match="Please call"):
        list(start.read_from_http())
    with pytest.raises(RuntimeError, match="OnDiskCacheHolder"):
        start.end_caching().end_caching()
    with pytest.raises(ValueError, match="mutually exclusive"):
        start.end_caching(filepath_fn=str, same_filepath_fn=True)
