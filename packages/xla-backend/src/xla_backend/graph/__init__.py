"""Facts about FX graphs, and the means to edit them."""
