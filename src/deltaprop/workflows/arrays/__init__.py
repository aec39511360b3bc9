"""Workflows of a `Network` on array files."""
