"""What the demo, the benchmark and the readiness proof have in common."""
