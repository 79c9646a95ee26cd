"""Keep work within memory: refuse what cannot fit, and cut the rest into chunks."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Linux's control groups, versions 2 and 1: the folder, the limit, the use, and the cache in it.
CONTROL_GROUPS = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def free_memory(root: Path = Path("/")) -> float:
    """The bytes that are free on the machine, and within a container's or SLURM job's limit."""
    free, listed = [psutil.virtual_memory().available], root / "proc/self/cgroup"
    lines = listed.read_text().splitlines() if listed.exists() else []
    groups = dict(line.split(":", 2)[1:] for line in lines)
    for folder, limit, used, cache in CONTROL_GROUPS:
        own = Path(groups.get(folder, "").lstrip("/"))
        for group in (root / "sys/fs/cgroup" / folder / one for one in (own, *own.parents)):
            with suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                room = int((group / limit).read_text()) - int((group / used).read_text())
                free.append(room + int(counts.get(cache, 0)))
    per_cpu = int(os.getenv("SLURM_MEM_PER_CPU", 0)) * int(os.getenv("SLURM_CPUS_ON_NODE", 1))
    if megabytes := int(os.getenv("SLURM_MEM_PER_NODE", per_cpu)):
        free.append(megabytes * 2**20 - psutil.Process().memory_info().rss)
    return min(free)


def require_memory(size_bytes: float, what: str, free_bytes: float | None = None) -> None:
    """Raise MemoryError, before any work, if `what` needs more memory than is free."""
    if free_bytes is None:
        free_bytes = free_memory() if size_bytes >= 1e8 else size_bytes  # Asking takes a while.
    if size_bytes > free_bytes:
        raise MemoryError(
            f"{what} would need {size_bytes / 1e9:,.1f} GB of memory, "
            f"and {free_bytes / 1e9:,.1f} GB is free"
        )


def chunks(draws: int, bytes_per_draw: float, target_bytes: float = 32e6) -> Iterator[slice]:
    """Slices of `range(draws)` whose working memory is near `target_bytes`, or one draw each."""
    require_memory(bytes_per_draw, "one draw")
    step = max(1, int(target_bytes // bytes_per_draw))
    return (slice(start, min(start + step, draws)) for start in range(0, draws, step))
