import hashlib
import io
import pickle
import zipfile

import pytest
from servers import serving
from tabular import write

from feedline.text import SST2, _sst2

FILES = {
    "train.tsv": 'sentence\tlabel\na "gem" \t1\n1984 \t0\n',
    "dev.tsv": "sentence\tlabel\n007 \t1\n",
    "test.tsv": "index\tsentence\n0\tnull \n",
}
EXAMPLES = [[('a "gem"', 1), ("1984", 0)], [("007", 1)], [("null",)]]


@pytest.fixture
def glue(monkeypatch, tmp_path):
    """A server with the archive, in the place of GLUE's."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in FILES.items():
            archive.writestr(f"SST-2/{name}", text)
    with serving() as server:
        server.objects["SST-2.zip"] = data.getvalue()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(_sst2, "URL", f"{server.url}/SST-2.zip")
        monkeypatch.setattr(_sst2, "MD5", hashlib.md5(data.getvalue()).hexdigest())
        yield server


@pytest.mark.parametrize("folder", ["", "SST-2", "datasets/SST2/SST-2"])
def test_a_folder_with_the_files_is_read_as_it_is(tmp_path, glue, folder):
    for name, text in FILES.items():
        write(tmp_path / folder / name, text)
    assert list(map(list, SST2(tmp_path))) == EXAMPLES
    dev = SST2(tmp_path / folder / "dev.tsv", split="dev")
    assert (len(dev), list(pickle.loads(pickle.dumps(dev)))) == (1, EXAMPLES[1])
    assert not glue.requests


def test_the_archive_is_downloaded_once_on_first_use(tmp_path, glue):
    train, dev, test = SST2(tmp_path)
    assert not glue.requests
    assert list(train) == EXAMPLES[0]
    glue.requests.clear()
    assert [list(dev), list(test)] == EXAMPLES[1:]
    assert not glue.requests
    assert (tmp_path / "datasets/SST2/SST-2/dev.tsv").read_text() == FILES["dev.tsv"]


def test_a_damaged_archive_is_never_used_or_kept(tmp_path, glue):
    good, glue.objects["SST-2.zip"] = glue.objects["SST-2.zip"], b"damaged"
    with pytest.raises(RuntimeError, match="does not match the expected hash"):
        list(SST2(tmp_path, "dev"))
    assert not list(tmp_path.rglob("*.zip"))
    write(tmp_path / "datasets/SST2/SST-2.zip", good[:-1])
    glue.objects["SST-2.zip"] = good
    assert list(SST2(tmp_path, "dev")) == EXAMPLES[1]


def test_a_failed_download_names_the_cure(tmp_path, glue):
    glue.objects.clear()
    with pytest.raises(OSError, match=r"no .*dev\.tsv.*Pass the folder"):
        list(SST2(tmp_path, "dev"))


@pytest.mark.parametrize("split", ["valid", ("train", "valid"), None])
def test_an_unknown_split_is_a_type_error(tmp_path, split):
    with pytest.raises(TypeError, match="split is one of"):
        SST2(tmp_path, split)
