"""Model files: the checksummed archive, and migrations from earlier format versions."""
