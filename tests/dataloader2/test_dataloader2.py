import multiprocessing
import os
import random
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.dataloader2 import (
    DataLoader2,
    InProcessReadingService,
    MultiProcessingReadingService,
    PauseIteration,
    PrototypeMultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
)
from feedline.dataloader2.adapter import CacheTimeout, Shuffle
from feedline.datapipes.iter import IterableWrapper
from feedline.datapipes.map import SequenceWrapper

Pair = namedtuple("Pair", "left right")
SERVICES = {
    "none": None,
    "in process": InProcessReadingService(),
    "no workers": MultiProcessingReadingService(0),
    "one worker": MultiProcessingReadingService(1, worker_prefetch_cnt=0, main_prefetch_cnt=0),
    "three workers": MultiProcessingReadingService(3),
}
each_service = pytest.mark.parametrize("service", SERVICES.values(), ids=SERVICES)


def on(workers, pipe):
    return DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers))


def with_pid(item):
    return item, os.getpid()


def with_draws(item):
    return item, random.random(), np.random.rand(), torch.rand(()).item()


class Stays(fl.Pipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return map(with_pid, self.source)

    def is_replicable(self):
        return False


class Counting:
    """Not a pipe, only an iterable."""

    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        self.items, self.count = iter(self.pipe), 0
        return self

    def __next__(self):
        self.count += 1
        return next(self.items)


def recorder(log, name="", rewrite=None):
    class Recorder(ReadingServiceInterface):
        def initialize(self, datapipe):
            log.append(f"initialize{name}")
            return datapipe

        def initialize_iteration(self, seed_generator):
            log.append(f"begin{name}")
            return rewrite

        def finalize_iteration(self):
            log.append(f"end{name}")

        def finalize(self):
            log.append(f"finalize{name}")

    return Recorder()


@each_service
@pytest.mark.parametrize("point", [None, "sharding_filter", "sharding_round_robin_dispatch"])
def test_each_item_comes_once_and_in_order_in_every_epoch(service, point):
    pipe = IterableWrapper(range(20))
    pipe = (getattr(pipe, point)() if point else pipe).map(abs)
    with DataLoader2(pipe, reading_service=service) as loader:
        assert list(loader) == list(loader) == list(range(20))


@each_service
def test_items_are_not_converted(service):
    items = [np.arange(3), (1, 2), Pair(np.float32(1), "a"), None]
    with DataLoader2(fl.pipe(items).sharding_filter(), reading_service=service) as loader:
        array, plain, pair, nothing = loader
    assert type(array) is np.ndarray
    assert (type(plain), type(pair), type(pair.left), nothing) == (tuple, Pair, np.float32, None)


def test_workers_persist_take_turns_and_end_at_shutdown():
    before = set(multiprocessing.active_children())
    with on(3, IterableWrapper(range(10)).sharding_filter().map(with_pid)) as loader:
        pids = [pid for _, pid in loader]
        assert [pid for _, pid in loader] == pids == (pids[:3] * 4)[:10]
    assert len({*pids, os.getpid()}) == 4
    assert set(multiprocessing.active_children()) <= before
    with pytest.raises(RuntimeError, match="already been shut down"):
        iter(loader)


def test_a_finished_worker_is_passed_over():
    pipe = IterableWrapper(range(10)).sharding_filter().filter(lambda x: x % 2 == 1 or x < 2)
    assert list(on(2, pipe)) == [0, 1, 3, 5, 7, 9]


def test_a_map_before_a_dispatch_runs_in_one_process_and_one_after_it_in_every_worker():
    pipe = IterableWrapper(range(30)).map(with_pid)
    pipe = pipe.sharding_round_robin_dispatch(fl.SHARDING_PRIORITIES.MULTIPROCESSING).map(with_pid)
    items = list(on(3, pipe))
    before, after = {pid for (_, pid), _ in items}, {pid for _, pid in items}
    assert [item for (item, _), _ in items] == list(range(30))
    assert (len(before), len(after), len({*before, *after, os.getpid()})) == (1, 3, 5)


@pytest.mark.parametrize("filter_first", [True, False])
def test_a_filter_beside_a_dispatch_loses_nothing(filter_first):
    pipe = IterableWrapper(range(11)).shuffle()
    if filter_first:
        pipe = pipe.sharding_filter().map(abs).sharding_round_robin_dispatch()
    else:
        pipe = pipe.sharding_round_robin_dispatch().map(abs).sharding_filter()
    assert sorted(on(2, pipe.shuffle())) == list(range(11))


def test_a_step_that_is_not_replicable_stays_in_this_process():
    items = list(on(2, Stays(IterableWrapper(range(6)).sharding_filter().map(with_pid))))
    assert {pid for _, pid in items} == {os.getpid()}
    assert len({pid for (_, pid), _ in items} - {os.getpid()}) == 2


@each_service
def test_epochs_differ_and_either_kind_of_seed_fixes_them(service):
    pipe = IterableWrapper(range(30)).shuffle().sharding_filter().map(with_draws)
    loader = DataLoader2(pipe, reading_service=service)
    for seed in (torch.manual_seed, loader.seed):
        runs = []
        for value in (1, 1, 2):
            seed(value)
            runs.append((list(loader), list(loader)))
        assert runs[0] == runs[1]
        epochs = [*runs[0], *runs[2]]
        assert len({tuple(item[0] for item in epoch) for epoch in epochs}) == 4
        assert len({draw for epoch in epochs for item in epoch for draw in item[1:3]}) == 240
    with pytest.raises(ValueError, match="uint64"):
        loader.seed(2**64)


def test_a_seed_reaches_the_pipe_of_a_custom_service():
    loader = DataLoader2(IterableWrapper(range(30)).shuffle(), reading_service=recorder([]))
    loader.seed(1)
    first, second = list(loader), list(loader)
    loader.seed(1)
    assert list(loader) == first != second


def test_no_epoch_is_started_before_it_is_asked_for():
    calls = multiprocessing.Value("i", 0)

    def count(item):
        with calls.get_lock():
            calls.value += 1

    with on(2, IterableWrapper(range(40)).sharding_filter().map(count)) as loader:
        loader.seed(0)
        assert len([*loader, *loader]) == 80
    assert calls.value == 80


def test_an_iterator_may_be_abandoned_and_is_then_invalid():
    with on(2, IterableWrapper(range(10)).sharding_filter()) as loader:
        for _ in range(100):
            old = iter(loader)
            assert (next(old), next(old)) == (0, 1)
            assert list(loader) == list(range(10))
        with pytest.raises(RuntimeError, match="iterator has been invalidated"):
            next(old)


@each_service
def test_a_limit_outlasts_resume(service):
    items = iter(DataLoader2(IterableWrapper(range(12)).sharding_filter(), None, service))
    items.limit(3)
    assert (list(items), list(items)) == ([0, 1, 2], [])
    items.resume()
    assert list(items) == [3, 4, 5]
    items.resume()
    items.limit(2)
    assert list(items) == [6, 7]
    items.limit(None)
    items.resume()
    assert list(items) == [8, 9, 10, 11]


@pytest.mark.parametrize("point", ["sharding_filter", "sharding_round_robin_dispatch"])
def test_an_error_comes_in_its_turn_and_shuts_the_loader_down(point):
    loader = on(2, getattr(IterableWrapper(range(20)), point)().map(lambda x: x + 0 // (x - 7)))
    items = iter(loader)
    assert [next(items) for _ in range(7)] == list(range(7))
    with pytest.raises(ZeroDivisionError, match="Original Traceback"):
        next(items)
    with pytest.raises(RuntimeError, match="already been shut down"):
        iter(loader)


def test_the_pipe_and_the_service_are_copied():
    data, service = [1, 2, 3], MultiProcessingReadingService(0)
    pipe = IterableWrapper(data).shuffle()
    loader = DataLoader2(pipe, Shuffle(False), service)
    data.clear()
    service.num_workers = 5
    assert (list(loader), loader.reading_service.num_workers) == ([1, 2, 3], 0)
    assert pipe._enabled


def test_what_cannot_be_pickled_is_shared():
    assert list(DataLoader2(fl.pipe(x for x in range(3)).map(lambda x: -x))) == [0, -1, -2]


@pytest.mark.parametrize("workers", [0, 2])
def test_map_pipes_and_plain_sequences_are_iterated(workers):
    theirs = torch.utils.data.datapipes.map.SequenceWrapper([0, 1, 2])
    for source in (SequenceWrapper([0, -1, -2]).map(abs), theirs, [0, 1, 2]):
        assert list(on(workers, source)) == [0, 1, 2]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("filtered", [True, False])
def test_torchs_own_pipes_are_shuffled_and_split(workers, filtered):
    pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(30)).shuffle()
    pipe = pipe.sharding_filter(fl.SHARDING_PRIORITIES.MULTIPROCESSING) if filtered else pipe
    loader = on(workers, pipe.map(with_draws))
    loader.seed(1)
    first, second = list(loader), list(loader)
    loader.seed(1)
    assert list(loader) == first
    assert [item[0] for item in first] != [item[0] for item in second]
    assert sorted(item[0] for item in first) == list(range(30))
    assert len({item[1] for item in first + second}) == 60


def test_the_shuffle_adapter_switches_or_adds_a_shuffle():
    plain, ordered = IterableWrapper(range(50)), list(range(50))
    with pytest.warns(UserWarning, match="does not contain a `Shuffler`"):
        assert list(DataLoader2(plain, Shuffle())) != ordered
    assert list(DataLoader2(plain, Shuffle(False))) == ordered
    assert list(DataLoader2(plain.shuffle(), [Shuffle(None)])) != ordered
    assert list(DataLoader2(plain.shuffle(), [Shuffle(False), Shuffle(None)])) == ordered
    assert list(DataLoader2(plain.shuffle(), [Shuffle(False), Shuffle(True)])) != ordered


def test_the_cache_adapter_sets_every_wait():
    inner = IterableWrapper(["a"]).on_disk_cache().on_disk_cache().end_caching()
    pipe = DataLoader2(inner.end_caching(), CacheTimeout(7)).datapipe
    assert (pipe.timeout, pipe._stretch._last.timeout, inner.timeout) == (7, 7, 300)


def test_a_service_is_told_of_each_epoch_once():
    log = []
    with DataLoader2(IterableWrapper(range(3)), reading_service=recorder(log)) as loader:
        next(iter(loader))
        items = iter(loader)
        assert (list(items), list(items)) == ([0, 1, 2], [])
    loader.shutdown()
    assert log == ["initialize", "begin", "end", "begin", "end", "finalize"]


def test_a_sequence_of_services_ends_in_reverse_and_rewrites_each_epoch_once():
    log = []
    first = recorder(log, " a", lambda pipe: pipe.map(lambda x: x + 1))
    last = recorder(log, " b", lambda pipe: pipe.map(lambda x: x * 10))
    service = SequentialReadingService(first, MultiProcessingReadingService(2), last)
    with DataLoader2(IterableWrapper(range(3)), reading_service=service) as loader:
        assert list(loader) == list(loader) == [10, 20, 30]
    epoch = ["begin a", "begin b", "end b", "end a"]
    assert log == ["initialize a", "initialize b", *epoch, *epoch, "finalize b", "finalize a"]


def test_a_service_may_return_any_iterable_whose_attributes_show():
    class Wrapping(ReadingServiceInterface):
        def initialize(self, datapipe):
            return Counting(datapipe)

    items = iter(DataLoader2(IterableWrapper(range(3)), reading_service=Wrapping()))
    assert (next(items), next(items), items.count) == (0, 1, 2)


def test_a_pause_stops_the_loop_but_not_the_epoch():
    class Pausing(Counting):
        def __next__(self):
            if self.count == 2:
                self.count += 1
                raise PauseIteration
            return super().__next__()

    log = []
    items = iter(DataLoader2(IterableWrapper(range(4)), None, recorder(log, rewrite=Pausing)))
    assert (list(items), log[-1]) == ([0, 1], "begin")
    assert (list(items), log[-1]) == ([2, 3], "end")


def test_prefetching_in_process_maps_on_a_thread():
    pipe = IterableWrapper(range(9)).map(lambda x: (x, os.getpid(), threading.get_ident()))
    with DataLoader2(pipe, reading_service=InProcessReadingService(2)) as loader:
        items, pids, threads = zip(*loader, strict=True)
    assert (items, set(pids)) == (tuple(range(9)), {os.getpid()})
    assert threading.get_ident() not in threads


def test_bad_arguments_are_named():
    with pytest.raises(RuntimeError, match="provide datapipe"):
        iter(DataLoader2(None))
    with pytest.raises(TypeError, match="returned None"):
        DataLoader2(IterableWrapper([]), lambda pipe: None)
    with pytest.raises(ValueError, match="num_workers"):
        MultiProcessingReadingService(-1)
    with pytest.raises(AssertionError, match="multiprocessing_context"):
        MultiProcessingReadingService(1, "thread")
    with pytest.raises(ValueError, match="timeout"):
        CacheTimeout()
    with pytest.warns(UserWarning, match="deprecated"):
        assert PrototypeMultiProcessingReadingService(2).num_workers == 2
