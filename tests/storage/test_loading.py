"""Readers and file operators under the loader: workers, ranks, resuming and skipping."""

import gzip
import json
import pickle
import tarfile
import tracemalloc

import pytest
import torch
from archives import tar_bytes, write, zip_bytes
from photos import encode, picture
from resuming import check_resumes

import feedline as fl
from feedline.datapipes.iter import FileLister, FSSpecFileLister, IterableWrapper

SIZES = [5, 0, 7, 3, 4]
IDS = [[sum(SIZES[:shard]) + row for row in range(size)] for shard, size in enumerate(SIZES)]
ALL = list(range(sum(SIZES)))


def members(ids):
    return [(f"{n:02}.id", b"%d" % n) for n in ids]


def files():
    found = {f"loose/{name}": content for name, content in members(ALL)}
    for shard, ids in enumerate(IDS):
        found[f"tar/{shard}.tar"] = tar_bytes(members(ids))
        found[f"gz/{shard}.tar.gz"] = gzip.compress(tar_bytes(members(ids)))
        found[f"zip/{shard}.zip"] = zip_bytes(members(ids))
        found[f"csv/{shard}.csv"] = b"id\n" + b"".join(b"%d\n" % n for n in ids)
    return found


def id_of(row):
    return int(row["id"])


def data_of(row):
    return int(row["data"])


def content_of(item):
    return int(item[1].read())


def cached(root, url):
    urls = IterableWrapper([f"{url}/csv/{shard}.csv" for shard in range(len(SIZES))])
    downloads = urls.on_disk_cache(lambda url: f"{root}/cache/{url[-5:]}").read_from_http()
    paths = downloads.end_caching(same_filepath_fn=True)
    return paths.open_files("b").parse_csv_as_dict().map(id_of)


def opened(root, kind):
    return FileLister(root / kind).open_files("b")


# Each takes a folder and a URL that hold `files()`, and gives the ids in order.
PIPES = {
    "indexed tar": lambda root, url: fl.read_tar(root / "tar").map(id_of),
    "compressed tar": lambda root, url: fl.read_tar(root / "gz").map(id_of),
    "remote tar": lambda root, url: fl.read_tar(f"{url}/tar").map(id_of),
    "files": lambda root, url: fl.read_files(root / "loose").map(data_of),
    "remote files": lambda root, url: fl.read_files(f"{url}/loose").map(data_of),
    "load_from_tar": lambda root, url: opened(root, "gz").load_from_tar().map(content_of),
    "load_from_zip": lambda root, url: opened(root, "zip").load_from_zip().map(content_of),
    "webdataset": lambda root, url: (
        opened(root, "tar").load_from_tar().webdataset().map(lambda row: int(row[".id"].read()))
    ),
    "fsspec": lambda root, url: (
        FSSpecFileLister(f"{url}/csv").open_files_by_fsspec().parse_csv_as_dict().map(id_of)
    ),
    "disk cache": cached,
}


@pytest.fixture(params=PIPES)
def ids(request, tmp_path, web):
    web.objects = files()
    return PIPES[request.param](write(tmp_path, web.objects), web.url)


def delivered(pipe, **options):
    with fl.DataLoader(pipe, batch_size=3, seed=0, **options) as loader:
        return [n for batch in loader for n in batch[: fl.valid(batch)].tolist()]


def test_workers_change_nothing(ids):
    assert delivered(ids) == delivered(ids, num_workers=2) == ALL
    shuffled = delivered(ids.shuffle(buffer_size=6))
    assert shuffled != ALL and sorted(shuffled) == ALL
    assert delivered(ids.shuffle(buffer_size=6), num_workers=2) == shuffled
    assert delivered(ids.shuffle(buffer_size=6), num_workers=2, executor="thread") == shuffled


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_share_out_each_sample_once(ids, shuffle):
    pipe = ids.shuffle(buffer_size=6) if shuffle else ids
    shares = [delivered(pipe, shard=(rank, 2), uneven="allow", num_workers=rank) for rank in (0, 1)]
    assert all(shares) and sorted(shares[0] + shares[1]) == ALL


@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming(ids, shuffle):
    check_resumes(lambda: (ids.shuffle(buffer_size=6) if shuffle else ids).batch(4).collate())


def test_spawned_workers_read_the_same(tmp_path, web):
    web.objects = files()
    write(tmp_path, web.objects)
    first, *others = (make(tmp_path, web.url) for make in PIPES.values())
    found = delivered(first.concat(*others), num_workers=1, multiprocessing_context="spawn")
    assert found == ALL * len(PIPES)


def test_open_files_cross_from_workers(tmp_path):
    streams = opened(write(tmp_path, files()), "tar").sharding_filter().load_from_tar()
    with fl.DataLoader(streams, batch_size=None, num_workers=2) as loader:
        assert sorted(map(content_of, loader)) == ALL


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("form", ["folder", "cached", "url", "tar", "tar.gz"])
def test_a_bad_photo_is_named_and_can_be_skipped(form, workers, tmp_path, web):
    photos = {f"{n}/photo{n}.jpg": encode(picture(40, 30, n)) for n in range(7)}
    photos["4/photo4.jpg"] = photos["4/photo4.jpg"][:-99]
    if form.startswith("tar"):
        write(tmp_path, {f"s.{form}": tar_bytes(photos.items(), "w" + form[3:].replace(".", ":"))})
        rows, column = fl.read_tar(tmp_path), "jpg"
    else:
        web.objects = photos
        rows, column = (
            fl.read_images(web.url if form == "url" else write(tmp_path, photos)),
            "image",
        )
    if form == "cached":
        rows = rows.map(fl.vision.Decode(16), input_col=column).in_memory_cache()
    crops = rows.shuffle().map(fl.vision.RandomResizedCrop(8), input_col=column).batch(4).collate()

    with pytest.raises(OSError, match=r"(?s)truncated.*photo4"):
        list(fl.DataLoader(crops, num_workers=workers))
    with fl.DataLoader(crops, num_workers=workers, on_error="skip") as loader:
        assert sum(len(batch[column]) for batch in loader) == 6
        assert ["photo4" in str(error) for error in loader.errors] == [True]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_lost_shard_is_named_and_can_be_skipped(web, workers, shuffle):
    web.objects = files()
    web.fault = lambda request: 503 if request.path.startswith("/tar/2.tar") else None
    url = web.url.replace("//", "//user:hunter2@") + "/tar/{0..4}.tar?token=hunter2"
    rows = fl.read_tar(url, storage_options={"retries": 1})
    pipe = (rows.shuffle() if shuffle else rows).map(id_of)

    with pytest.raises(OSError, match=r"tar/2\.tar after 2 attempt") as raised:
        delivered(pipe, num_workers=workers)
    with fl.DataLoader(pipe, batch_size=None, num_workers=workers, on_error="skip") as loader:
        assert sorted(loader) == sorted({*ALL} - {*IDS[2]})
        assert ["2.tar" in str(error) for error in loader.errors] == [True]
        shown = [raised.value, loader.errors, loader.explain(), loader.stats()]
        assert "hunter2" not in "".join(map(str, shown)) + json.dumps(loader.state_dict())


def test_crops_follow_the_seed_and_the_epoch_only(tmp_path):
    write(tmp_path, {f"{n % 2}/{n}.jpg": encode(picture(60, 40, n)) for n in range(6)})
    crop = fl.vision.RandomResizedCrop(16, flip=True)
    crops = fl.read_images(tmp_path).map(crop, input_col="image").batch(4).collate()

    def epochs(**options):
        with fl.DataLoader(pickle.loads(pickle.dumps(crops)), seed=0, **options) as loader:
            return [torch.cat([batch["image"] for batch in loader]) for _ in range(2)]

    first, second = epochs()
    assert not torch.equal(first, second)
    assert all(map(torch.equal, epochs(num_workers=2), (first, second)))


@pytest.mark.parametrize(("suffix", "fewest"), [("tar", 40), ("tar.gz", 12)])
def test_shards_of_one_class_are_mixed_at_the_start_middle_and_end(tmp_path, suffix, fewest):
    for shard in range(100):
        content = tar_bytes(members(range(40 * shard, 40 * shard + 40)), format=tarfile.GNU_FORMAT)
        packed = content if suffix == "tar" else gzip.compress(content, 1)
        write(tmp_path, {f"{shard:02}.{suffix}": packed})
    pipe = fl.read_tar(tmp_path).shuffle(buffer_size=400).map(id_of)
    batches = [batch.tolist() for batch in fl.DataLoader(pipe, 80, seed=0)]
    assert sorted(n for batch in batches for n in batch) == list(range(4000))
    classes = [len({n // 40 for n in batch}) for batch in batches]
    assert min(classes) >= fewest  # Unmixed, a batch holds 2.


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_memory_stays_flat_while_a_tar_is_read(tmp_path, suffix):
    content = tar_bytes([(f"{n}.bin", b"%08d" % n * 1000) for n in range(4000)])
    write(tmp_path, {f"s.{suffix}": content if suffix == "tar" else gzip.compress(content, 1)})
    loader, held = fl.DataLoader(fl.read_tar(tmp_path), None), []
    tracemalloc.start()
    try:
        for n, row in enumerate(loader):
            assert row == {"__key__": str(n), "bin": b"%08d" % n * 1000}
            if n % 100 == 0:
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert len(held) == 40
    assert max(held) < len(content) / 3
    assert min(held[-10:]) - min(held[10:20]) < 2000 * 512  # Less than a header for each member.
