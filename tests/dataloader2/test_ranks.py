import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl
from feedline.dataloader2 import DataLoader2, DistributedReadingService
from feedline.datapipes.iter import IterableWrapper

CASES = [
    "filter",
    "filter on workers",
    "no point",
    "dispatch",
    "dispatch alone",
    "unknown length",
    "hook",
    "torch",
    "torch, no point",
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    job = [Path(__file__).with_name("ranks_job.py"), folder]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    subprocess.run([*torchrun, *place, *job], env=env, check=True, timeout=150)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_ranks_take_equal_disjoint_shares_with_draws_of_their_own(ranks, case):
    epochs = list(zip(*(rank[case]["epochs"] for rank in ranks), strict=True))
    for one, other in epochs:
        assert len(one) == len(other) == 20
        assert len({item for item, _ in one + other}) == 40
    assert len({tuple(item for item, _ in one) for one, _ in epochs}) == 3
    assert len({draw for one, other in epochs for _, draw in one + other}) == 120


@pytest.mark.parametrize("case", CASES)
def test_a_seed_repeats_an_epoch_and_a_state_resumes_on_other_workers(ranks, case):
    for result in (rank[case] for rank in ranks):
        assert result["again"] == result["epochs"][1]
        assert result["resumed"] == result["epochs"][1:]


def test_a_loader_goes_through_torchs_distributed_checkpoint(ranks):
    for unbroken, resumed in (rank["checkpoint"] for rank in ranks):
        assert resumed == unbroken
        assert len(resumed) >= 16


def test_ranks_adopt_the_seed_of_the_first(ranks):
    assert [rank["seed"] for rank in ranks] == [2**63, 2**63]


def test_fullsync_stops_all_ranks_with_the_shortest(ranks):
    assert [rank["plain"] for rank in ranks] == [[[0, 1, 2], []]] * 2
    assert [rank["unsplit"] for rank in ranks] == [[0, 1, 2]] * 2
    assert [rank["split"] for rank in ranks] == [[0, 2, 4], [1, 3, 5]]


def test_a_rank_that_is_left_alone_times_out(ranks):
    assert [text[:17] for text in ranks[0]["alone"]] == ["Only 1 of 2 ranks"] * 2


def test_under_a_sharded_loader_fullsync_means_drop():
    pipe = IterableWrapper(range(7)).sharding_filter().fullsync()
    shares = [list(fl.DataLoader(pipe, None, shard=(rank, 3))) for rank in range(3)]
    assert shares == [[0, 3], [1, 4], [2, 5]]


def test_a_process_group_is_required():
    pipe = IterableWrapper(range(3))
    for iterable in (pipe.fullsync(), DataLoader2(pipe, None, DistributedReadingService())):
        with pytest.raises(RuntimeError, match="Torch Distributed is required to be initialized"):
            list(iterable)
