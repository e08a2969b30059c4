"""One build serves every supported torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tomli

import feedline as fl

ROOT = Path(__file__).parents[2]
#: A folder filled by `pip install --no-deps --target FOLDER torch==VERSION`.
OTHER_TORCH = os.environ.get("FEEDLINE_OTHER_TORCH")

PROGRAM = """
import torch
import feedline as fl

vocab = fl.text.build_vocab_from_iterator([["a", "b", "b"]])
pipe = fl.pipe([["a"], ["b", "a"], ["b"]] * 3).shuffle().map(vocab).batch(2).collate(pad=-1)
first, second = (fl.DataLoader(pipe, num_workers=workers, seed=0) for workers in (2, 0))
head = next(iter(first))
second.load_state_dict(first.state_dict())
large = fl.DataLoader([torch.full((99_999,), n) for n in range(4)], 2, num_workers=2)
print(torch.__version__)
print([batch.tolist() for batch in (head, *second)], [batch.sum().item() for batch in large])
"""


def test_the_package_is_pure_python_and_caps_no_torch():
    package = Path(fl.__file__).parent
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.name for path in files if path.suffix not in (".py", ".pyi")} <= {"py.typed"}
    for path in files:
        text = path.read_text()
        assert not [name for name in ("cpp_extension", "load_library", "libtorch") if name in text]
    settings = tomli.loads((ROOT / "pyproject.toml").read_text())
    assert not [need for need in settings["build-system"]["requires"] if "torch" in need]
    (need,) = (need for need in settings["project"]["dependencies"] if need.startswith("torch"))
    assert need.removeprefix("torch>=").replace(".", "").isdigit()


@pytest.mark.skipif(not OTHER_TORCH, reason="needs a second torch in FEEDLINE_OTHER_TORCH")
def test_another_torch_gives_the_same_batches():
    def run(**settings):
        command = [sys.executable, "-c", PROGRAM]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    (version, batches), (other, others) = run(), run(PYTHONPATH=OTHER_TORCH)
    assert version != other
    assert batches == others
    assert batches.endswith("[99999, 499995]")
