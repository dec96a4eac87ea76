"""Once a graph: partition it, and write the host program."""
