"""Runs torch's own operator database through the backend, against eager. See `python -m tests.opsweep --help`."""
