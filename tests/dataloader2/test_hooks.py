import os
import random
import signal
from functools import partial

import pytest
import torch

import feedline as fl
from feedline.dataloader2 import (
    DataLoader2,
    InProcessReadingService,
    MultiProcessingReadingService,
    WorkerInfo,
)
from feedline.dataloader2.graph import apply_sharding, list_dps, set_datapipes_seed, traverse_dps
from feedline.datapipes.iter import IterableWrapper

TorchWrapper = torch.utils.data.datapipes.iter.IterableWrapper
POINTS = [None, "sharding_filter", "sharding_round_robin_dispatch"]


def hooked(pipe, init=None, reset=None, workers=2, context=None):
    service = MultiProcessingReadingService(
        workers, context, worker_init_fn=init, worker_reset_fn=reset
    )
    return DataLoader2(pipe, reading_service=service)


def at(point, pipe):
    return getattr(pipe, point)() if point else pipe


def tagged(tag, item):
    return item, tag


class Numbers(fl.Pipe):
    start, step = 0, 1

    def __iter__(self):
        return iter(range(self.start, 21, self.step))


class Stays(fl.Pipe):
    def __init__(self, *sources):
        self.sources = sources

    def __iter__(self):
        return ((item, os.getpid()) for source in self.sources for item in source)

    def is_replicable(self):
        return False


@pytest.mark.parametrize("point", POINTS)
def test_each_worker_calls_init_once_and_reset_in_each_epoch_before_it_maps(point):
    calls = []

    def init(pipe, info):
        calls.append(info)
        return pipe

    def reset(pipe, info, seeds):
        calls.append((seeds.generate_shared_seed(), seeds.generate_seed()))
        return pipe

    pipe = at(point, IterableWrapper(range(12)).shuffle()).map(lambda x: (x, os.getpid(), calls[:]))
    with hooked(pipe, init, reset) as loader:
        epochs = list(loader), list(loader)
    assert not calls
    for number, epoch in enumerate(epochs):
        assert sorted(item[0] for item in epoch) == list(range(12))
        assert {len(item[2]) for item in epoch} == {2 + number}
    one, other = {pid: seen for _, pid, seen in epochs[1]}.values()
    assert (one[0], other[0]) == (WorkerInfo(2, 0), WorkerInfo(2, 1))
    assert one[1][0] == other[1][0] != one[2][0] == other[2][0]
    assert len({seeds[1] for seeds in one[1:] + other[1:]}) == 4


@pytest.mark.parametrize("point", POINTS)
def test_steps_that_hooks_add_neither_repeat_items_nor_pile_up(point):
    def init(pipe, info):
        return pipe.map(partial(tagged, info.worker_id))

    def reset(pipe, info, seeds):
        return pipe.map(partial(tagged, "reset"))

    with hooked(at(point, IterableWrapper(range(9))), init, reset) as loader:
        assert list(loader) == list(loader) == [((x, x % 2), "reset") for x in range(9)]


def by_filter(pipe, info):
    group = fl.SHARDING_PRIORITIES.MULTIPROCESSING
    return apply_sharding(pipe.sharding_filter(), info.num_workers, info.worker_id, group)


def by_bare_filter(pipe, info):
    return pipe.sharding_filter()


def by_closure(pipe, info):
    return pipe.filter(lambda item: item[0] % info.num_workers == info.worker_id)


def by_position(pipe, info):
    count, own = info.num_workers, info.worker_id
    return pipe.enumerate().filter(lambda pair: pair[0] % count == own).map(lambda pair: pair[1])


def not_at_all(pipe, info):
    return pipe.filter(lambda item: True)


@pytest.mark.parametrize("init", [by_filter, by_bare_filter, by_closure, by_position, not_at_all])
def test_each_item_comes_once_however_a_hook_shards(init):
    pipe = IterableWrapper(range(21)).shuffle().map(lambda x: (x, random.random()))
    with hooked(pipe, init, workers=3) as loader:
        for _ in range(2):
            items, draws = zip(*loader, strict=True)
            assert (sorted(items), len(set(draws))) == (list(range(21)), 21)


def test_a_hook_may_shard_a_source_of_the_users():
    def init(pipe, info):
        pipe.datapipe.start, pipe.datapipe.step = info.worker_id, info.num_workers
        return pipe

    assert list(hooked(Numbers().map(abs), init)) == list(range(21))


def test_a_hook_may_choose_the_share_of_an_existing_filter():
    def init(pipe, info):
        return apply_sharding(pipe, 2, 1 - info.worker_id)

    assert list(hooked(IterableWrapper(range(4)).sharding_filter(), init)) == [1, 0, 3, 2]


@pytest.mark.filterwarnings("ignore:Local function")
@pytest.mark.parametrize("wrap", [IterableWrapper, TorchWrapper])
@pytest.mark.parametrize("init", [None, by_filter, by_bare_filter])
def test_seeds_that_reset_sets_are_used(wrap, init):
    def reset(pipe, info, seeds):
        seeds.seed(123)
        set_datapipes_seed(list_dps(traverse_dps(pipe)), seeds, distributed_shared=True)
        return pipe

    with hooked(wrap(range(40)).shuffle(), init, reset) as loader:
        first = list(loader)
        assert list(loader) == first != sorted(first) == list(range(40))


def test_hooks_get_only_what_precedes_a_step_that_is_not_replicable():
    def init(pipe, info):
        return pipe.map(partial(tagged, type(pipe).__name__))

    pipe = Stays(IterableWrapper(range(4)).sharding_filter())
    assert list(hooked(pipe, init)) == [((x, "ShardingFilter"), os.getpid()) for x in range(4)]
    with pytest.raises(AssertionError, match="one replicable branch"):
        iter(hooked(Stays(IterableWrapper([1]), IterableWrapper([2])), init))


def test_a_source_that_is_not_replicable_is_hooked_once():
    loader = hooked(Stays(range(3)), lambda pipe, info: pipe.map(partial(tagged, info)))
    assert list(loader) == [((x, os.getpid()), WorkerInfo(1, 0)) for x in range(3)]


def test_the_hooks_of_the_in_process_service_run_here():
    log = []
    service = InProcessReadingService(
        init_fn=lambda pipe, info: log.append(info) or pipe.map(abs),
        reset_fn=lambda pipe, info, seeds: log.append("reset") or pipe.batch(2),
    )
    loader = DataLoader2(IterableWrapper([-1, -2, -3]), reading_service=service)
    assert list(loader) == list(loader) == [[1, 2], [3]]
    assert log == [WorkerInfo(1, 0), "reset", "reset"]


@pytest.mark.parametrize("point", POINTS)
def test_a_killed_worker_is_replaced_and_calls_the_hooks_again(point, tmp_path):
    def die_once(item):
        if item == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return item, torch.utils.data.get_worker_info().id

    def init(pipe, info):
        return pipe.map(partial(tagged, info.worker_id))

    items = list(hooked(at(point, IterableWrapper(range(9))).map(die_once), init))
    assert items == [((x, x % 2), x % 2) for x in range(9)]
    assert (tmp_path / "died").exists()


def test_hooks_reach_spawned_workers():
    def init(pipe, info):
        return pipe.map(lambda x: (x, info.num_workers))

    loader = hooked(IterableWrapper(range(3)).sharding_filter(), init, workers=1, context="spawn")
    assert list(loader) == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize(
    ("point", "init", "error", "text"),
    [
        (None, lambda pipe, info: None, TypeError, "must return a pipe"),
        (None, lambda pipe, info: {}["key"], KeyError, "key"),
        (POINTS[1], by_bare_filter, RuntimeError, "split twice"),
        (POINTS[2], lambda pipe, info: pipe.batch(2), RuntimeError, "item by item"),
    ],
)
def test_a_wrong_hook_is_explained(point, init, error, text):
    with pytest.raises(error, match=text):
        list(hooked(at(point, IterableWrapper(range(4))), init))
