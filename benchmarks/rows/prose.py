"""Text for the rows to read: SST-2, and the prose that ships with Python."""

import itertools
import random
import re
import sysconfig
from pathlib import Path

from benchmarks.spec import Job


def sst2(job: Job) -> list[tuple[str, int]]:
    """Sentences with their labels, starting over if the job wants more than the file has."""
    lines = job.real("sst2/train.tsv").read_text(encoding="utf-8").splitlines()[1:]
    rows = [(text.strip(), int(label)) for text, label in (line.split("\t") for line in lines)]
    return list(itertools.islice(itertools.cycle(rows), job.shape.samples))


def paragraphs(limit: int) -> list[str]:
    """Distinct paragraphs of the standard library's docstrings, in a fixed random order."""
    root = Path(sysconfig.get_path("stdlib"))
    found = {}
    for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        if path.parent.name in ("test", "site-packages"):
            continue
        for docstring in re.findall(rb'"""(.*?)"""', path.read_bytes(), re.DOTALL):
            for paragraph in re.split(rb"\n\s*\n", docstring):
                if _is_prose(words := paragraph.split()):
                    found[b" ".join(words).decode()] = None
    shuffled = list(found)
    random.Random(0).shuffle(shuffled)
    return shuffled[:limit]


def _is_prose(words: list[bytes]) -> bool:
    plain = sum(word.isalpha() for word in words)
    return len(words) >= 10 and plain >= 0.6 * len(words) and words[0].isalpha()


def describe(source: str, texts: list[str]) -> str:
    words = [word for text in texts for word in text.split()]
    distinct = len(set(words)) / len(words)
    return f"{source}: {len(texts):,} texts, {len(words):,} words, {distinct:.1%} of them distinct."
