"""A bounded, thread-safe cache of executables keyed on shapes."""
