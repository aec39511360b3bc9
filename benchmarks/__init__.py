"""Benchmarks of deltaprop and its peer libraries. Run `python -m benchmarks --help` from the repository root."""
