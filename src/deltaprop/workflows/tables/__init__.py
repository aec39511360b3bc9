"""Workflows of a tabular model on table files."""
