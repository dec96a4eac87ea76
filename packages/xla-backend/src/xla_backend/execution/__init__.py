"""Once a shape, and on each call: find, compile and run an executable."""
