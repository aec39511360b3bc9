"""Gradient checks, path sums and training diagnostics."""
