"""The two built-in runtimes."""
