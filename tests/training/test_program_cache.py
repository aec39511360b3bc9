"""Cached programs are bounded in bytes once their models are deleted."""

import gc
import tracemalloc
from dataclasses import dataclass

import numpy as np

import deltaprop as dp
from deltaprop.training.program_cache import ProgramCache


@dataclass
class StubProgram:
    nbytes: int


class Owner:
    pass


def create_program_runner():
    """Return a function that runs the program of a given size, and the list of sizes that were built."""
    cache, built_sizes = ProgramCache(max_bytes=100, max_programs=4, working_set_size=2), []

    @cache.memoize
    def get_program(nbytes):
        built_sizes.append(nbytes)
        return StubProgram(nbytes)

    return lambda nbytes, owner: cache.record_use(get_program(nbytes), owner), built_sizes


def test_least_recently_used_program_is_evicted_past_the_byte_limit():
    run_program, built_sizes = create_program_runner()
    for nbytes in 40, 41, 40, 42, 40, 41:
        run_program(nbytes, Owner())
    assert built_sizes == [40, 41, 42, 41]


def test_program_count_is_bounded():
    run_program, built_sizes = create_program_runner()
    for nbytes in 1, 2, 3, 4, 5, 2, 1:
        run_program(nbytes, Owner())
    assert built_sizes == [1, 2, 3, 4, 5, 1]


def test_oversized_programs_are_cached_only_while_their_owner_is_alive():
    (run_program, built_sizes), owner = create_program_runner(), Owner()
    for nbytes in 500, 600, 500, 600:
        run_program(nbytes, owner)
    assert built_sizes == [500, 600]
    del owner
    run_program(600, Owner())
    assert built_sizes == [500, 600, 600]


def test_deleted_networks_leave_at_most_the_cache_limit_allocated():
    x = np.zeros((1024, 2), np.float32)
    tracemalloc.start()
    try:
        for width in range(8000, 8006):  # Each workspace has at least 65 MB.
            dp.Network([2, width, 2]).fit(x, np.zeros(1024, int), batch_size=1024, epochs=1)
        gc.collect()
        allocated_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert allocated_bytes < 160 << 20
