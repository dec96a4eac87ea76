"""Methods for the operators whose form decides their speed or their precision."""
