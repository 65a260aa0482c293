"""The benchmark. `run.py` is the command; each part is a module with a `run(options)` that yields tables."""
