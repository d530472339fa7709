"""What Linux's control groups, and so a container or a cluster's job, leave of the memory."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path


def free_memory(root: Path = Path("/")) -> float:
    """The bytes that this process may still take, under its own group and all above. Infinite if none has a limit."""
    free = math.inf
    with contextlib.suppress(OSError, ValueError):  # not Linux
        for group in _groups(root):
            with contextlib.suppress(OSError, ValueError):  # no memory controller, or the limit is "max"
                free = min(free, _free_in(group))
    return max(free, 0)


def _groups(root: Path) -> Iterator[Path]:
    memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for mount in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        place, _, source = mount.partition(" - ")
        if not source.startswith("cgroup"):
            continue
        top, mount_point = place.split()[3:5]  # a container's mount shows only the groups below `top`
        controller = "" if source.startswith("cgroup2") else "memory"
        for _, controllers, path in memberships:
            if controller in controllers.split(",") and Path(path).is_relative_to(top) and ".." not in Path(path).parts:
                own = Path(path).relative_to(top)
                yield from (root / mount_point.lstrip("/") / group for group in (own, *own.parents))


def _free_in(group: Path) -> int:
    """limit - usage + page cache, which the kernel gives up before it kills."""
    counts = {name: int(value) for name, value in map(str.split, (group / "memory.stat").read_text().splitlines())}
    if "hierarchical_memory_limit" in counts:  # version 1
        limit, usage, prefix = counts["hierarchical_memory_limit"], "memory.usage_in_bytes", "total_"
    else:
        limit, usage, prefix = int((group / "memory.max").read_text()), "memory.current", ""
    cache = sum(counts.get(prefix + name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    return min(limit, limit - int((group / usage).read_text()) + cache)
