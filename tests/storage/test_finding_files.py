import bz2
import gzip
import lzma
import os
import pickle

import pyarrow as pa
import pytest
from archives import write

from feedline._sources.storage import find_files


def names(*args, **kwargs):
    return [file.name for file in find_files(*args, **kwargs)]


def test_a_folder_is_sorted_and_free_of_litter(tmp_path):
    litter = [".a.csv", "_SUCCESS", "__MACOSX/a.csv", ".git/a.csv", "_temporary/0/a.csv"]
    real = ["A.CSV", "_DSC1.csv", "b/c.csv.gz", "d.txt"]
    write(tmp_path, dict.fromkeys(litter + real[::-1], b""))
    assert [file.url for file in find_files(tmp_path)] == [str(tmp_path / name) for name in real]
    assert names(tmp_path, [".csv"]) == ["A.CSV", "_DSC1.csv", "c.csv.gz"]
    assert names(tmp_path / "**") == names(tmp_path)
    assert names(tmp_path / "d.txt", [".csv"]) == ["d.txt"]
    assert names(tmp_path / "_SUCCESS") == ["_SUCCESS"]


def test_lists_and_ranges_keep_their_order(tmp_path):
    write(tmp_path, dict.fromkeys(["8", "9", "10", "09"], b""))
    assert names(tmp_path / "{8..10}") == ["8", "9", "10"]
    assert names([tmp_path / "9", f"file://{tmp_path}/{{09..10}}"]) == ["9", "09", "10"]
    with pytest.raises(FileNotFoundError, match="/11"):
        find_files(tmp_path / "{8..11}")
    with pytest.raises(ValueError, match="limit"):
        find_files("{0..99999999999}")


def test_brackets_and_braces_may_be_part_of_a_name(tmp_path):
    write(tmp_path, dict.fromkeys(["run[1]/a[2].txt", "run[1]/{1..2}.bin", "run1/a2.txt"], b""))
    assert names(tmp_path / "run[1]/a[2].txt") == names(tmp_path / "run[1]/*.txt") == ["a[2].txt"]
    assert names(tmp_path / "run[1]/{1..2}.bin") == ["{1..2}.bin"]


@pytest.mark.parametrize("pattern", ["", "missing.csv", "*.csv"])
def test_finding_nothing_is_an_error(tmp_path, pattern):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        find_files(tmp_path / pattern, [".csv"])


def test_a_url_never_runs_a_command(tmp_path):
    with pytest.raises(FileNotFoundError):
        find_files(f"pipe:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


def test_an_unknown_storage_option_is_an_error(tmp_path):
    with pytest.raises(TypeError, match="colums"):
        find_files(tmp_path, colums=["a"])


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, {"data/a": b"", "elsewhere/b": b""})
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert names(tmp_path / "data") == ["a", "b"]


def test_relative_paths_survive_pickling_and_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"d/a": b"content"}))
    files = pickle.loads(pickle.dumps(find_files(["d", "d/*"])))
    os.chdir("d")
    assert [(file.url, file.read(1, 4), file.size) for file in files] == [("d/a", b"ont", 7)] * 2


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("GZ", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
        ("lz4", lambda data: pa.compress(data, "lz4", asbytes=True)),
    ],
)
def test_compressed_files_are_read_whole_or_not_at_all(tmp_path, suffix, compress):
    packed = compress(b"one\n") + compress(b"two\n" * 100)
    write(tmp_path, {f"good.{suffix}": packed, f"short.{suffix}": packed[:-5]})
    good, short = find_files(tmp_path)
    with good.open() as stream:
        assert list(stream) == [b"one\n"] + [b"two\n"] * 100
    assert good.compressed and good.read() == packed
    with pytest.raises(OSError, match=f"short.{suffix} is cut short"), short.open() as stream:
        stream.read()
