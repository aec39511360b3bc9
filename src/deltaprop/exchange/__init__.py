"""Load, import and export models."""
