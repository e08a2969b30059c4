"""Data-parallel groups inside a larger job, as under pipeline parallelism."""

import json
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from samples import FORK, flat

import feedline as fl

#: Ranks 0 and 2 hold the stages of one replica, and ranks 1 and 3 those of the other.
STAGES = [[0, 1], [2, 3]]


def run(rank, folder):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=30), world_size=4, rank=rank)
    torch.manual_seed(42 + rank)
    group = [dist.new_group(ranks) for ranks in STAGES][rank // 2]
    indexed = fl.pipe(range(41)).shuffle()
    # One stage reads while the other waits, so a collective over all four would hang.
    for stage in STAGES:
        if rank in stage:
            loaders = [
                fl.DataLoader(range(41), 3, shuffle=True, shard=group),
                fl.DataLoader(indexed, 3, shard=(rank % 2, 2)),
                fl.DataLoader(indexed.filter(lambda x: x >= 0), 3, shard=group, num_workers=1),
            ]
            seen = [[batch[: fl.valid(batch)].tolist() for batch in one] for one in loaders]
            (folder / f"{rank}.json").write_text(json.dumps(seen))
        dist.barrier()
    dist.destroy_process_group()


def test_the_stages_of_a_replica_get_the_same_data_and_replicas_disjoint_data(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    ranks = [FORK.Process(target=run, args=(rank, tmp_path)) for rank in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert seen[:2] == seen[2:]
    for left, right in zip(*seen[:2], strict=True):
        assert len(left) == len(right)
        assert sorted(flat(left + right)) == list(range(41))
