"""Split an FX graph into the fewest partitions that an accelerator supports."""
