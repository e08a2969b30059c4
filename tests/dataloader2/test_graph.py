import threading
from types import SimpleNamespace

import pytest
import torch

import feedline as fl
from feedline.dataloader2 import graph as g
from feedline.dataloader2.random import SeedGenerator
from feedline.datapipes.iter import IterableWrapper, Mapper
from feedline.datapipes.map import SequenceWrapper

TorchWrapper = torch.utils.data.datapipes.iter.IterableWrapper
both_kinds = pytest.mark.parametrize("wrap", [IterableWrapper, TorchWrapper])


class Holder(fl.Pipe):
    def __init__(self, held):
        self.held, self.lock = held, threading.Lock()

    def __iter__(self):
        return iter(self.held["pipes"][0])


def parity(number):
    return number % 2


def diamond(wrap=IterableWrapper):
    p = SimpleNamespace(source=wrap(range(-4, 0)))
    p.first = p.source.map(abs)
    p.even, p.odd = p.first.demux(2, parity)
    p.second = p.even.map(str)
    p.end = p.second.zip(p.odd)
    return p, g.traverse_dps(p.end)


@both_kinds
def test_pipes_are_listed_breadth_first_and_exclusions_cover_their_inputs(wrap):
    p, graph = diamond(wrap)
    everything = [p.end, p.second, p.odd, p.even, p.even.main_datapipe, p.first, p.source]
    assert g.list_dps(graph) == everything
    assert g.list_dps(graph, exclude_dps=p.first) == everything[:-2]
    assert g.list_dps(graph, exclude_dps=[p.first, p.second]) == [p.end, p.odd]
    assert set(g.get_all_graph_pipes(graph)) == set(everything)


def test_pipes_are_found_by_their_exact_type():
    p, graph = diamond()
    assert g.find_dps(graph, Mapper) == [p.second, p.first]
    assert g.find_dps(graph, fl.Pipe) == []


def test_inputs_are_found_in_containers_and_cycles_without_pickling():
    keyed = SequenceWrapper([1])
    source = keyed.to_iter_datapipe()
    holder = Holder({"pipes": [source]})
    source.reader = holder.itself = holder
    inputs = {id(source): (source, {id(keyed): (keyed, {})})}
    assert g.traverse_dps(holder) == {id(holder): (holder, inputs)}
    g.replace_dp(g.traverse_dps(holder), source, IterableWrapper([7]))
    assert list(holder) == [7]
    with pytest.raises(RuntimeError, match="Expected `IterDataPipe`"):
        g.traverse_dps([1])


@both_kinds
def test_a_pipe_is_replaced_and_removed_in_place(wrap):
    p, graph = diamond(wrap)
    graph = g.replace_dp(graph, p.first, p.first.map(int.bit_length))
    assert list(p.end) == [("2", 3), ("2", 1)]
    graph = g.remove_dp(graph, p.second)
    assert list(p.end) == [(2, 3), (2, 1)]
    assert graph == g.traverse_dps(p.end)
    new = p.end.map(sum)
    assert g.replace_dp(graph, p.end, new) == g.traverse_dps(new)
    assert g.remove_dp(g.traverse_dps(new), new) == graph
    with pytest.raises(RuntimeError, match="Cannot remove the source DataPipe"):
        g.remove_dp(graph, p.source)
    with pytest.raises(RuntimeError, match="Cannot remove the receiving DataPipe"):
        g.remove_dp(graph, p.end)


@both_kinds
def test_seeds_are_shared_upstream_of_a_filter_and_private_after_it(wrap):
    def seeds(seed, worker):
        before = wrap(range(9)).shuffle()
        after = before.sharding_filter().shuffle()
        assert g.set_graph_random_seed(after, SeedGenerator(seed).spawn(worker)) is after
        return before._seed, after._seed

    assert seeds(1, 0) == seeds(1, 0)
    assert seeds(1, 0)[0] == seeds(1, 1)[0] != seeds(2, 0)[0]
    assert seeds(1, 0)[1] != seeds(1, 1)[1]


@both_kinds
def test_graph_settings_shard_seed_and_switch(wrap):
    pipe = wrap(range(20)).shuffle().sharding_filter()
    orders = [list(g.apply_random_seed(pipe, torch.Generator().manual_seed(s))) for s in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
    assert list(g.apply_sharding(g.apply_shuffle_settings(pipe, False), 5, 2)) == [2, 7, 12, 17]
    with pytest.raises(RuntimeError, match="cannot mix"):
        g.apply_sharding(pipe, 2, 0, fl.SHARDING_PRIORITIES.DISTRIBUTED)
    with pytest.raises(RuntimeError, match="Sharding twice"):
        g.apply_sharding(pipe.map(abs).sharding_filter(), 2, 0)


@pytest.mark.parametrize(
    ("seed", "expected"),
    [  # From torchdata 0.9.
        (0, [6679402142117448868, 684265014234019051, 5892734326067077929]),
        (2**40 + 5, [14919568093614062324, 17556305880429268797, 9962841379506664444]),
        (-1, [5433557989824845073]),
    ],
)
def test_both_streams_start_with_torchdatas_values(seed, expected):
    seeds = SeedGenerator(seed)
    assert [seeds.generate_shared_seed() for _ in expected] == expected
    assert [seeds.generate_seed() for _ in expected] == expected
    seeds.seed(seed)
    assert seeds.generate_seed() == expected[0]


def test_spawning_keeps_the_shared_stream_and_derives_a_private_one():
    parent = SeedGenerator(3)
    parent.generate_shared_seed()
    family = [parent.spawn(0), parent.spawn(1), parent.spawn(0).spawn(1), parent]
    assert len({seeds.generate_shared_seed() for seeds in family}) == 1
    private = [seeds.generate_seed() for seeds in family]
    assert len(set(private)) == 4
    assert parent.spawn(1, inplace=True) is parent
    assert parent.generate_seed() == private[1]
    with pytest.raises(ValueError, match="larger than 0"):
        parent.spawn(-1)


def test_an_unseeded_generator_advances_torchs():
    torch.manual_seed(0)
    first, second = SeedGenerator().generate_seed(), SeedGenerator().generate_seed()
    torch.manual_seed(0)
    assert SeedGenerator().generate_seed() == first != second
