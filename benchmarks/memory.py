"""Memory of process trees, from Linux's /proc. Elsewhere the figures are missing."""

from collections.abc import Iterable
from pathlib import Path

PROC = Path("/proc")


def _fields(pid: int, file: str, *names: str) -> int:
    try:
        lines = (PROC / str(pid) / file).read_text().splitlines()
    except OSError:  # The process has ended.
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(names))


def proportional(pids: Iterable[int]) -> int:
    """Summed PSS, less mapped files, which are page cache that any reader would fill."""
    return sum(_fields(pid, "smaps_rollup", "Pss_Anon:", "Pss_Shmem:") for pid in pids)


def standalone(pid: int, forked_from: int) -> int:
    """What a forked process would occupy if it had imported its libraries itself."""
    return _fields(pid, "status", "RssAnon:", "RssShmem:") + _fields(
        forked_from, "status", "RssFile:"
    )


def group_members(group: int) -> list[int]:
    members = []
    for folder in PROC.glob("[0-9]*"):
        try:
            state, _, its_group, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        except (OSError, ValueError):  # The process has ended.
            continue
        if int(its_group) == group and state != b"Z":
            members.append(int(folder.name))
    return members


class Peak:
    """The most that a process group has added to the memory in use since this was made.

    PSS divides a shared page among its users, so the sum is exact only if it also covers `others`:
    the processes that the group shares pages with.
    """

    def __init__(self, group: int, others: list[int]) -> None:
        self._group = group
        self._others = others
        self._own_high = proportional(group_members(group))
        self._before = self._high = self._own_high + proportional(others)

    def sample(self) -> None:
        own = proportional(group_members(self._group))
        if own > self._own_high:  # Reading the others is slow, and matters only at a new high.
            self._own_high = own
            self._high = max(self._high, own + proportional(self._others))

    @property
    def added(self) -> int | None:
        return self._high - self._before if self._before else None
