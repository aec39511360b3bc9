"""The timing harness of every suite.

A suite declares `Benchmark`s. `run_benchmarks` builds each `Implementation`'s `Workload` in a process of its own,
samples them in interleaved rounds, and prints each `Result` against its targets.
"""
