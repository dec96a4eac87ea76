"""Our own decompositions, which apply while AOTAutograd traces."""
