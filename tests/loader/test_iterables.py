"""An IterableDataset is never duplicated, and never cut short."""

import itertools
import os
import random

import pytest
import torch.utils.data as data
from samples import Yields, flat, own_share

import feedline as fl

pytestmark = pytest.mark.filterwarnings("error::UserWarning:feedline")


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_a_plain_iterable_runs_once_with_one_warning(executor):
    loader = fl.DataLoader(Yields(lambda: range(101)), 8, num_workers=3, executor=executor)
    with pytest.warns(UserWarning, match="replicate"):
        assert flat(loader) == list(range(101))
    assert flat(loader) == list(range(101))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_plain_iterable_comes_once_in_silence_on_at_most_one_worker(workers):
    dataset = Yields(lambda: (number for number in range(101)))
    assert flat(fl.DataLoader(dataset, 8, num_workers=workers)) == list(range(101))


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_one_that_splits_itself_gives_torchs_batches(executor):
    dataset = Yields(lambda: own_share(23))
    ours = fl.DataLoader(dataset, 4, num_workers=3, executor=executor)
    assert flat(ours) == flat(data.DataLoader(dataset, 4, num_workers=3))


@pytest.mark.parametrize("persistent", [False, True])
def test_one_that_worker_init_fn_splits(persistent):
    def init(worker):
        dataset = data.get_worker_info().dataset
        whole = dataset.fn()
        dataset.fn = lambda: whole[worker::2]

    dataset = Yields(lambda: range(9))
    loader = fl.DataLoader(
        dataset, num_workers=2, worker_init_fn=init, persistent_workers=persistent
    )
    assert flat(loader) == flat(loader) == list(range(9))


def test_one_that_looks_at_its_id_only_later_is_whole():
    def late():
        yield from (100, 101, 102)
        yield from own_share(6)

    with pytest.warns(UserWarning, match="replicate"):
        assert flat(fl.DataLoader(Yields(late), num_workers=2)) == [100, 101, 102, *range(6)]


def test_a_plain_part_of_a_chain_is_not_repeated():
    chain = Yields(lambda: own_share(6)) + Yields(lambda: range(6, 9))
    assert sorted(flat(fl.DataLoader(chain, num_workers=2))) == list(range(9))


def test_replicate_overrides_the_look():
    dataset = Yields(lambda: range(2))
    assert flat(fl.DataLoader(dataset, num_workers=2, replicate=True)) == [0, 0, 1, 1]
    whole = fl.DataLoader(Yields(lambda: own_share(5)), num_workers=2, replicate=False)
    assert flat(whole) == list(range(5))


def test_replicas_may_agree_on_a_shuffle():
    class Shuffled(data.IterableDataset):
        rng = random.Random(0)

        def __iter__(self):
            order = list(range(30))
            self.rng.shuffle(order)
            random.shuffle(order)
            return (order[index] for index in own_share(30))

    loader = fl.DataLoader(Shuffled(), 2, num_workers=3, worker_init_fn=lambda _: random.seed(1))
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second


def test_lanes_draw_differently_in_each_epoch():
    dataset = Yields(lambda: (random.getrandbits(60) for _ in own_share(8)))
    loader = fl.DataLoader(dataset, num_workers=2, persistent_workers=True)
    assert len({*flat(loader), *flat(loader)}) == 16


@pytest.mark.parametrize("workers", [0, 1])
def test_iteration_goes_on_after_an_iterators_error(workers):
    batches = iter(fl.DataLoader(Yields(lambda: map(int, "1x3")), num_workers=workers))
    assert next(batches) == 1
    with pytest.raises(ValueError, match="invalid literal"):
        next(batches)
    assert flat(batches) == [3]


def test_a_length_that_turns_out_wrong_warns():
    class Boastful(Yields):
        def __len__(self):
            return 2

    loader = fl.DataLoader(Boastful(lambda: range(4)))
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        list(loader)
    with pytest.raises(TypeError):
        len(fl.DataLoader(Yields(list)))


def test_an_endless_stream_is_read_in_a_worker():
    dataset = Yields(lambda: itertools.repeat(os.getpid()))
    pids = set(flat(itertools.islice(fl.DataLoader(dataset, num_workers=1), 500)))
    assert len(pids) == 1
    assert os.getpid() not in pids
