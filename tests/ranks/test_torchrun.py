"""Real jobs on loopback, with an all-reduce at each step. The scenarios are in `job.py`."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from samples import flat

import feedline as fl


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_finish_in_step(ranks, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = Path(__file__).with_name("job.py")
    done = subprocess.run([*command, job, tmp_path], capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    seen = {name: [report[name] for report in reports] for name in reports[0]}

    kept = [x for x in range(60) if x % ranks == 0 or x % 7 == 0]
    for number in (0, 2):
        assert together(epochs[number] for epochs, _ in seen["uneven_filter"]) == kept
    assert [bool(warned) for _, warned in seen["uneven_filter"]] == [False] + [True] * (ranks - 1)
    assert all(map(all, seen["dropped"]))
    assert set(together(seen["dropped"])) < set(kept)

    shards, only_first, nothing = map(together, zip(*seen["empty_rank"], strict=True))
    assert (shards, only_first, nothing) == (list(range(13)), list(range(0, 12, ranks)), [])

    for shares in zip(*seen["filtered_shards"], strict=True):
        assert together(shares) == [x for x in range(13) if x % 4 != 3]

    for shares in zip(*seen["peeked"], strict=True):
        assert together(shares) == list(range(41))
    as_rank_zero = fl.DataLoader(fl.pipe(range(41)).shuffle(), 3, shard=(0, ranks), seed=42)
    assert flat(seen["peeked"][0][0]) == flat(as_rank_zero)

    assert together(rows for rows, *_ in seen["unset"]) == list(range(23))
    for _, logged, refusal, whole in seen["unset"]:
        assert (len(logged), "shard=True" in refusal, whole) == (1, True, 23)

    assert together(seen["skipping"]) == sorted(set(range(100)) - {5, 50, 51})
    assert all(results and all(results) for results in seen["resumed_at_every_step"])

    first, alone, *partner = seen["groups"]
    assert flat(zip(first, *partner, strict=True)) == alone
    assert sorted(alone) == list(range(20))

    for unbroken, resumed in seen["training"]:
        assert unbroken == resumed == seen["training"][0][0]


def together(shares):
    """The samples of all ranks, which must have taken equal steps."""
    shares = list(shares)
    assert len({len(share) for share in shares}) == 1
    return sorted(flat(itertools.chain(*shares)))
