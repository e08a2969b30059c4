import json
import random
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import paired, report
from benchmarks.content import read_pass
from benchmarks.rows import ROWS
from benchmarks.selection import find_rows, find_shapes
from benchmarks.spec import Outcome, Result, Role

ROOT = Path(__file__).parents[2]


def difference(row, one, other):
    return read_pass(ROWS[row], one).difference(read_pass(ROWS[row], other))


def pairs(features, labels):
    return [torch.tensor(features), torch.tensor(labels)]


def test_shuffled_content_ignores_order_batching_and_array_type():
    whole = [pairs([1, 2, 3], [4, 5, 6])]
    parts = [(np.array([3, 1]), np.array([6, 4])), pairs([2], [5])]
    assert difference("tensors", whole, parts) is None


@pytest.mark.parametrize(
    "wrong",
    [
        pairs([1, 2], [4, 5]),
        pairs([1, 2, 2], [4, 5, 5]),
        pairs([1, 2, 3], [5, 4, 6]),
        pairs([1.0, 2.0, 3.0], [4, 5, 6]),
    ],
    ids=["lost", "repeated", "mislabelled", "other dtype"],
)
def test_wrong_content_is_noticed(wrong):
    assert difference("tensors", [pairs([1, 2, 3], [4, 5, 6])], [wrong])


def test_ordered_rows_notice_order():
    assert difference("chain", [[1, 2], [3]], [[1], [2, 3]]) is None
    assert difference("chain", [[1, 2], [3]], [[2, 1], [3]])


def test_swapped_colour_channels_are_noticed():
    images = torch.tensor([120, 110, 90], dtype=torch.uint8).reshape(3, 1, 1).repeat(500, 1, 8, 8)
    labels = torch.arange(500)
    assert difference("photos", [(images, labels)], [(images + 1, labels)]) is None
    assert difference("photos", [(images, labels)], [(images.flip(1), labels)])


def test_row_names_need_no_quotes():
    rows = find_rows(["cached", "photos", "photos", "slow-reads", "trainer cpu"], False)
    assert [row.name for row in rows] == [
        "cached photos",
        "photos",
        "slow reads",
        "trainer cpu on arrays",
        "trainer cpu on records",
    ]
    with pytest.raises(ValueError, match="fotos"):
        find_rows(["fotos"], False)


def test_everyday_rows_run_only_on_request():
    assert "everyday" not in {row.group for row in find_rows([], False)}
    assert len(find_rows([], True)) == len(ROWS)


def test_shapes_are_parameters():
    [shape] = find_shapes([ROWS["tensors"]], ["batch=1e3"], 0.01)
    assert shape == {"samples": 1000, "width": 64, "batch": 1000}
    with pytest.raises(ValueError, match="batch, samples, width"):
        find_shapes([ROWS["tensors"]], ["depth=1"], 1)


def test_the_verdict_is_the_median_ratio_to_the_fastest_peer():
    def outcome(name, role, *costs):
        return Outcome(name, role, rounds=[{"cost": cost} for cost in costs])

    ours = outcome("feedline", Role.OURS, 1, 2, 1)
    result = Result("records", "", "samples/s", "3x", 3, None, {})
    result.outcomes = [ours, outcome("a", Role.PEER, 9, 9, 9), outcome("b", Role.PEER, 2, 5, 4)]
    verdict = ROWS["records"].target.judge(ours, result)
    assert (verdict.measured, verdict.met) == ("2.5x", False)


def test_a_run_becomes_a_table(tmp_path):
    output = tmp_path / "run.json"
    options = ["--quick", "--scale", "0.01", "--only", "feedline", "--only", "torch"]
    command = [sys.executable, "-m", "benchmarks", "records", "photos", *options]
    subprocess.run([*command, "--data", tmp_path, "--output", output], cwd=ROOT, check=True)

    run = json.loads(output.read_text())
    records, photos = run["rows"]
    assert [outcome["samples"] for outcome in records["outcomes"]] == [400, 400]
    assert records["fastest_peer"] == "torch"
    assert photos["status"].startswith("absent")

    page = f"before\n{report.MARKER}\nstale\n{report.MARKER}\nafter\n"
    page = report.with_section(page, report.section(run, "chart.svg"))
    assert page.startswith("before") and page.endswith("after\n") and "stale" not in page
    assert records["verdict"]["measured"] in page


SWITCHED = """
import multiprocessing
import feedline as fl
from benchmarks.stats_cost import Switch

multiprocessing.set_start_method("fork")
switch = Switch()
loader = fl.DataLoader(list(range(40)), 4, num_workers=1, persistent_workers=True)
list(loader)
switch.survey()
for timed in (False, True):
    before = loader.stats()
    switch.set(timed)
    assert len(list(loader)) == 10
    switch.set(True)
    after = loader.stats()
    assert after.batches - before.batches == 10 * timed
    assert (after.stages["collate"] > before.stages["collate"]) == timed
"""


def test_the_cost_of_timing_is_measured_against_a_loader_that_times_nothing():
    done = subprocess.run([sys.executable, "-c", SWITCHED], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("cost", [0, 0.03])
def test_bursts_of_noise_neither_add_to_a_paired_cost_nor_hide_it(cost):
    rng, noise = random.Random(0), 0.0

    def timed(costly):
        nonlocal noise
        noise = 0.6 * noise + 0.3 * rng.random() ** 8
        return (1 + cost * costly) * (1 + noise)

    ratio, error = paired.median_and_error(list(islice(paired.ratios(timed), 20_000)))
    assert error < 0.002 and ratio == pytest.approx(1 + cost, abs=0.002)


@pytest.mark.parametrize("period", [2, 4])
def test_a_cost_that_comes_every_few_turns_falls_on_both_sides(period):
    turns = count()
    ratios = paired.ratios(lambda costly: 1 + 0.03 * costly + (next(turns) % period == 0))
    assert all(1 < ratio < 1.03 for ratio in islice(ratios, 4))
