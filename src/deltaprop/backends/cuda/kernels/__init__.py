"""A Triton emitter for each recorded operation, and the choice of its tile sizes."""
