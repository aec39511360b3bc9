from importlib.util import find_spec

# If doctest collection skipped cases.py, the modules that import it would find it half initialised.
collect_ignore = [] if find_spec("torch") else ["cases.py"]
