import os
import subprocess
import sys
from pathlib import Path

import pytest
from scenes import Outcomes

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "examples")]),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",  # The ranks meet through a file.
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), folder]
    job = subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, timeout=400
    )
    assert job.returncode == 0, job.stderr[-4000:]
    return Outcomes([folder / "rank-0", folder / "rank-1"], job.stderr)


# The checks are listed in the job, since importing the frameworks here too would take seconds.
@pytest.mark.timeout(420)
@pytest.mark.parametrize("group", ["example", "Lightning", "Accelerate"])
def test_on_two_ranks(outcomes, group, subtests):
    names = [name for name in outcomes.found[0] if name.startswith(group)]
    assert names
    for name in names:
        with subtests.test(name):
            outcomes.check(name)
