"""Cutting a training graph into its forward and backward passes."""
