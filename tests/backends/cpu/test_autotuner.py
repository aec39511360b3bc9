import pytest

from deltaprop.backends.cpu.runtime.autotuner import ThreadCountAutotuner

ROWS_PER_STEP = 10


def simulate_relative_time(autotuner, seconds_per_row):
    """Run 1000 chunks on a simulated machine. Return the time taken, relative to that of the fastest thread count."""
    total_rows, total_seconds = 0, 0.0
    for _ in range(1000):
        thread_count, step_count = autotuner.choose_chunk()
        row_count = step_count * ROWS_PER_STEP
        seconds = row_count * seconds_per_row[thread_count]
        autotuner.record_timing(thread_count, row_count, seconds)
        total_rows, total_seconds = total_rows + row_count, total_seconds + seconds
    return total_seconds / (total_rows * min(seconds_per_row.values()))


@pytest.mark.parametrize("first_optimum", [1, 2, 8])
@pytest.mark.parametrize("second_optimum", [1, 4, 8])
def test_autotuner_follows_the_fastest_thread_count_when_it_changes(first_optimum, second_optimum):
    autotuner = ThreadCountAutotuner(8, 1e-6, ROWS_PER_STEP)
    for optimum in first_optimum, second_optimum:
        seconds_per_row = {count: 1e-6 * (count / optimum + optimum / count) for count in (1, 2, 4, 8)}
        assert simulate_relative_time(autotuner, seconds_per_row) < 1.05
