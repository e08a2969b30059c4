"""Checks on a real Ray cluster. Run only by `test_ray.py`, in a namespace without a network."""

import os
import socket
import sys
import time
from collections import namedtuple
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from resuming import plain, stored
from scenes import record

import feedline as fl

Sample = namedtuple("Sample", "index image noise node")
SLOW, FAILS, CRASHES = 3, 10, 11


def this_node():
    on_ray = fl.get_worker_info() is not None
    return sys.modules["ray"].get_runtime_context().get_node_id() if on_ray else "trainer"


def nodes_of(batches):
    return {node for batch in batches for node in batch.node}


class Noisy(fl.Dataset):
    """One loader serves most checks, since each actor takes seconds to import torch."""

    epoch = 0

    def __init__(self):
        self.scale = torch.ones(()).share_memory_()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 400

    def __getitem__(self, index):
        if index == 5 and self.epoch == FAILS:
            raise KeyError("no such photo")
        if index == 5 and self.epoch == CRASHES:
            os._exit(3)
        time.sleep(0.003 * (self.epoch == SLOW))
        noise = np.random.rand() + torch.rand(()).item()
        image = torch.full((128, 128), index) * self.scale
        return Sample(index, image, noise, this_node())


def photos(**options):
    return fl.DataLoader(Noisy(), 4, shuffle=True, seed=1, **options)


@cache
def on_ray():
    return photos(num_workers=2, executor="ray", persistent_workers=True)


def content(batches):
    return [plain([batch.index, batch.image.sum(), batch.noise]) for batch in batches]


def in_epoch(loader, epoch):
    loader.set_epoch(epoch)
    return iter(loader)


def batches_and_states_are_those_of_a_local_loader(cluster):
    local, remote = photos(), on_ray()
    ours, theirs = iter(local), iter(remote)
    assert content(islice(theirs, 5)) == content(islice(ours, 5))
    resumed = photos()
    resumed.load_state_dict(stored(remote.state_dict()))
    rest = list(theirs)
    assert content(rest) == content(ours) == content(resumed)
    assert type(rest[0]) is Sample
    assert nodes_of(rest) == {node.node_id for node in cluster.worker_nodes}


def batches_are_writable_and_may_be_kept(cluster):
    kept = list(in_epoch(on_ray(), 1))
    for batch in kept:
        batch.image.numpy()[...] += 1
    assert content(in_epoch(on_ray(), 2)) == content(in_epoch(photos(), 2))
    assert all((batch.image == batch.index[:, None, None] + 1).all() for batch in kept)


def an_error_keeps_its_type_and_names_the_sample(cluster):
    with pytest.raises(KeyError, match=r"(?s)no such photo.*sample 5.*__getitem__"):
        list(in_epoch(on_ray(), FAILS))


def a_lost_nodes_work_is_redone(cluster):
    batches = in_epoch(on_ray(), SLOW)
    before = list(islice(batches, 3))
    lost, left = cluster.worker_nodes
    cluster.remove_node(lost, allow_graceful=False)
    after = list(batches)
    assert content(before + after) == content(in_epoch(photos(), SLOW))
    assert lost.node_id in nodes_of(before)
    assert nodes_of(after[-2:]) == {left.node_id}


def a_sample_that_kills_its_worker_is_named(cluster):
    with pytest.raises(RuntimeError, match=r"exited unexpectedly.*on sample 5"):
        list(in_epoch(on_ray(), CRASHES))


def closing_stops_the_actors(cluster):
    import psutil

    def actors():
        titles = (process.info["cmdline"] or [""] for process in psutil.process_iter(["cmdline"]))
        return [title for title in titles if title[0].startswith("ray::Actor")]

    assert actors()
    on_ray().close()
    deadline = time.monotonic() + 20
    while actors() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not actors()


def a_pipes_lanes_run_on_a_local_cluster_that_the_loader_starts(cluster):
    import ray

    ray.shutdown()
    cluster.shutdown()
    del os.environ["RAY_ADDRESS"]
    words = fl.pipe(lambda: range(90)).shuffle(buffer_size=7).sharding_filter()
    words = words.filter(lambda n: n % 5 > 0).map(lambda n: (n, os.getpid())).batch(4).collate()
    local = fl.DataLoader(words, seed=2, lanes=2)
    remote = fl.DataLoader(words, seed=2, lanes=2, num_workers=2, executor="ray")
    batches = iter(local)
    next(batches)
    remote.load_state_dict(stored(local.state_dict()))
    got = list(remote)
    assert [plain(numbers) for numbers, _ in got] == [plain(numbers) for numbers, _ in batches]
    assert len({pid for _, pids in got for pid in pids.tolist()} - {os.getpid()}) == 2


CHECKS = [
    batches_and_states_are_those_of_a_local_loader,
    batches_are_writable_and_may_be_kept,
    an_error_keeps_its_type_and_names_the_sample,
    a_lost_nodes_work_is_redone,
    a_sample_that_kills_its_worker_is_named,
    closing_stops_the_actors,
    a_pipes_lanes_run_on_a_local_cluster_that_the_loader_starts,
]


def start_cluster():
    """A head without cores, and two nodes with one each."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray would have a network."
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1"}
    notices_soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    cluster = Cluster()
    cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=notices_soon, **small)
    for _ in range(2):
        cluster.add_node(num_cpus=1, **small)
    os.environ["RAY_ADDRESS"] = cluster.address
    return cluster


if __name__ == "__main__":
    cluster = start_cluster()
    for check in CHECKS:
        record(Path(sys.argv[1]), check.__name__, check, cluster)
