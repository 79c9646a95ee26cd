"""Keep work within memory: refuse what cannot fit, and cut the rest into chunks."""

from collections.abc import Iterator

import psutil


def require_memory(size_bytes: float, what: str, free_bytes: float | None = None) -> None:
    """Raise MemoryError, before any work, if `what` needs more memory than is free."""
    if free_bytes is None:
        if size_bytes < 1e8:
            return
        free_bytes = psutil.virtual_memory().available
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
