import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from ray_cluster import on_cluster
from scenes import Outcomes

import feedline as fl

# Ray probes the network by itself. The process namespace ends whatever it leaves running.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]


@pytest.fixture(scope="module")
def outcomes():
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("A network namespace cannot be made here.")
    with tempfile.TemporaryDirectory() as folder:  # Short, since sockets are made in it.
        settings = {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        results = Path(folder) / "results"
        command = [*ISOLATED, sys.executable, on_cluster.__file__, results]
        job = subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, timeout=400
        )
        return Outcomes([results], job.stdout + job.stderr)


@pytest.mark.timeout(420)
@pytest.mark.parametrize("check", [check.__name__ for check in on_cluster.CHECKS])
def test_on_a_cluster(outcomes, check):
    outcomes.check(check)


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install.*\[ray\]"):
        list(fl.DataLoader(["a"], num_workers=1, executor="ray", collate_fn=tuple))
