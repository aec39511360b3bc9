"""Training, resuming, prediction and evaluation from data files, with defaults. Messages name command-line options."""
