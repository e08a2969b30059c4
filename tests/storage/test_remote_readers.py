"""Every reader, against servers that are slow and unreliable."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from archives import tar_bytes

import feedline as fl

FILES, ROWS = 8, 40


def saved(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def lines(template, ids):
    return b"".join(template % n for n in ids)


def tar(ids):
    return tar_bytes([(f"{n}.id", b"%d" % n) for n in ids])


# By suffix: the reader, the column of the ids, and a file's content.
KINDS = {
    "csv": (fl.read_csv, "id", lambda ids: b"id\n" + lines(b"%d\n", ids)),
    "jsonl": (fl.read_jsonl, "id", lambda ids: lines(b'{"id": %d}\n', ids)),
    "jsonl.gz": (fl.read_jsonl, "id", lambda ids: gzip.compress(lines(b'{"id": %d}\n', ids))),
    "txt": (fl.read_text, "text", lambda ids: lines(b"%d\n", ids)),
    "parquet": (
        fl.read_parquet,
        "id",
        lambda ids: saved(lambda to: pq.write_table(pa.table({"id": ids}), to)),
    ),
    "npz": (fl.read_numpy, "id", lambda ids: saved(lambda to: np.savez(to, id=ids))),
    "tar": (fl.read_tar, "id", tar),
    "tar.gz": (fl.read_tar, "id", lambda ids: gzip.compress(tar(ids))),
}


def objects(suffix):
    content = KINDS[suffix][2]
    return {f"d/{n}.{suffix}": content(range(n * ROWS, (n + 1) * ROWS)) for n in range(FILES)}


def ids(suffix, url, shuffle=False, **options):
    reader, column, _ = KINDS[suffix]
    rows = reader(url, storage_options=options)
    return [int(row[column]) for row in (rows.shuffle() if shuffle else rows)]


@pytest.mark.parametrize("fault", [503, ("drop", 50)])
@pytest.mark.parametrize("suffix", KINDS)
def test_every_row_arrives_once_despite_faults(web, suffix, fault):
    web.objects = objects(suffix)
    web.fail_first(fault, times=3, when=lambda request: request.path.endswith(suffix))
    assert ids(suffix, f"{web.url}/d") == list(range(FILES * ROWS))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "tar.gz"])
def test_every_row_arrives_once_from_s3(s3, suffix):
    s3.put(objects(suffix))
    s3.proxy.fail_first(503, when=lambda request: request.path.endswith(suffix))
    found = ids(suffix, f"{s3.url}/d", shuffle=True, **s3.options)
    assert sorted(found) == list(range(FILES * ROWS))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("suffix", KINDS)
def test_several_files_are_fetched_at_once(web, suffix, shuffle):
    web.objects, web.latency = objects(suffix), 0.03
    reader = KINDS[suffix][0]
    rows = reader(f"{web.url}/d")
    web.most_active = 0
    assert len(list(rows.shuffle() if shuffle else rows)) == FILES * ROWS
    assert web.most_active > 1


@pytest.mark.parametrize("suffix", KINDS)
def test_an_object_that_never_answers_is_named(web, suffix):
    web.objects = objects(suffix)
    web.fault = lambda request: 503 if request.path == f"/d/5.{suffix}" else None
    with pytest.raises(OSError, match=rf"/d/5\.{suffix} after 3 attempt"):
        ids(suffix, f"{web.url}/d", retries=2)


def test_a_failure_ahead_waits_for_its_own_rows(web):
    web.objects = objects("txt")
    rows, found = fl.read_text(f"{web.url}/d"), []
    del web.objects["d/5.txt"]
    with pytest.raises(FileNotFoundError, match=r"5\.txt"):
        found.extend(int(row["text"]) for row in rows)
    assert found == list(range(5 * ROWS))
