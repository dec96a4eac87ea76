"""Counting and reporting what the backend does."""
