"""Items, lengths and error types equal torchdata 0.9's, which runs in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torchdata_cases
from torchdata_cases import CASES, SEEDS, outcome

from feedline import datapipes


@pytest.fixture(scope="module")
def expected():
    folder = Path(sys.prefix, "torchdata09")
    if not folder.is_dir():
        pytest.skip("torchdata 0.9 is not installed; `make` installs it")
    done = subprocess.run(
        [sys.executable, "-W", "ignore", torchdata_cases.__file__],
        env={**os.environ, "PYTHONPATH": str(folder)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", CASES)
def test_operator_agrees_with_torchdata(name, expected):
    assert [outcome(datapipes, name, seed) for seed in SEEDS] == expected[name]
