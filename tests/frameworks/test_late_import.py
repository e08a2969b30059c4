"""A loader that was built before its framework was imported."""

import subprocess
import sys

import pytest

START = """
import sys
import feedline as fl
loader = fl.DataLoader(range(12), 2, shuffle=True, seed=0, shard=(1, 2))
expected = [batch.tolist() for batch in loader]
loader.set_epoch(0)
assert not {"accelerate", "lightning"} & sys.modules.keys()
"""
USES = {
    "prepare": """
from accelerate import Accelerator
assert Accelerator(cpu=True).prepare(loader) is loader
""",
    "skip": """
from accelerate import skip_first_batches
assert [batch.tolist() for batch in skip_first_batches(loader, 1)] == expected[1:]
""",
    "fabric": """
from lightning.fabric import Fabric
fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
assert not fabric._requires_distributed_sampler(loader)
""",
}


@pytest.mark.parametrize("use", USES)
def test_it_is_treated_like_any_other(use):
    done = subprocess.run([sys.executable, "-c", START + USES[use]], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
