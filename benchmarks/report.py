"""Put one run's table and chart into docs/performance.md."""

import argparse
import json
from pathlib import Path

from benchmarks import tables
from benchmarks.tables import Record
from benchmarks.targets import times

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
MARKER = "<!-- results -->"
MET, MISSED, INK, FAINT = "#2a6fb0", "#d9822b", "#222222", "#dddddd"


def section(run: Record, chart: str) -> str:
    machine = run["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    absent = {
        outcome["name"]
        for result in run["rows"]
        for outcome in result["outcomes"]
        if outcome["status"] != "ok"
    }
    parts = [
        f"![Speed of feedline over the fastest peer on each row]({chart})",
        tables.summary(run["rows"]),
        "The rows that miss their targets, with feedline's speed over each other contender's:",
        tables.misses(run["rows"]),
        f"Measured on {run['date']} by `{run['command']}`, on {machine['cores']} cores of "
        f"{machine['cpu']} with {machine['memory_gib']} GiB of memory ({machine['system']}).",
        f"Versions: {versions}.",
    ]
    if absent:
        parts.append(f"Absent or failed on some row: {', '.join(sorted(absent))}.")
    return "\n\n".join(parts)


def with_section(page: str, text: str) -> str:
    if page.count(MARKER) != 2:
        raise ValueError(f"The page needs two {MARKER} lines, between which the table goes.")
    before, _, after = page.split(MARKER)
    return f"{before}{MARKER}\n\n{text}\n\n{MARKER}{after}"


def draw(run: Record, path: Path) -> None:
    """A bar for each row whose target is a speed-up; the table has the others."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = [
        row
        for row in run["rows"]
        if row["verdict"] and row["target_speedup"] and row["group"] != "everyday"
    ]
    rows.sort(key=_speedup)
    names, speedups = [row["row"] for row in rows], list(map(_speedup, rows))
    targets = [row["target_speedup"] for row in rows]

    figure = Figure(figsize=(8, 1.3 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = [MET if row["verdict"]["met"] else MISSED for row in rows]
    axes.barh(names, [speedup - 1 for speedup in speedups], 0.62, left=1, color=colours)
    marks = axes.scatter(targets, names, 190, INK, marker="|", zorder=3, label="target")
    for name, speedup in zip(names, speedups, strict=True):
        where = axes.get_yaxis_transform()
        axes.text(1.08, name, times(speedup), transform=where, ha="right", va="center")  # type: ignore[arg-type]

    ticks = [0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlim(min([1, *speedups]) / 1.1, max([3, *speedups, *targets]) * 1.15)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.grid(axis="x", color=FAINT)
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(
        f"feedline over the fastest peer, on {run['machine']['cores']} cores", loc="left"
    )
    key = [Patch(color=MET, label="target met"), Patch(color=MISSED, label="target missed"), marks]
    figure.legend(handles=key, loc="outside lower center", ncols=3, frameon=False)
    # The same results give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "feedline"}):
        figure.savefig(path, metadata={"Date": None})


def _speedup(row: Record) -> float:
    return float(row["speedups"][row["fastest_peer"]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file from python -m benchmarks")
    parser.add_argument("--page", type=Path, default=PAGE, help="the chart goes beside it")
    options = parser.parse_args()
    chart = options.page.with_suffix(".svg")
    try:
        run = json.loads(options.results.read_bytes())
        page = with_section(options.page.read_text(encoding="utf-8"), section(run, chart.name))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    draw(run, chart)
    options.page.write_text(page, encoding="utf-8")
    print(f"Wrote {options.page} and {chart}")


if __name__ == "__main__":
    main()
