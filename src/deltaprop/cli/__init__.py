"""The command line: each command parses its options, calls `workflows` or `reports`, and prints.

`--help` imports every command, so a command imports NumPy and its dependents only when it runs.
"""
