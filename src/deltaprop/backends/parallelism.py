"""Resolve `n_jobs` to a thread count."""

import os
from functools import cache


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return a positive `n_jobs` unchanged. None and -1 mean all available cores, -2 all but one, and so on."""
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # joblib sets it in its workers.
    core_count = min(_count_cores(), int(limit)) if limit.isdecimal() else _count_cores()
    return max(1, core_count + 1 + (n_jobs or -1))


@cache
def _count_cores() -> int:
    """Count the cores allowed by the CPU affinity and the cgroup quota."""
    from joblib import cpu_count

    return int(cpu_count())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_cores.cache_clear)
