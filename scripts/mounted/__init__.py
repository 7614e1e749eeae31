"""The outside suites and the benchmark for the FUSE mount."""
