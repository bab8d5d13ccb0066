"""A whole fleet as processes on loopback, for the fault proofs, the scale benchmark and the tests."""
