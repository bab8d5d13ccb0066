"""What runs on a board: the probe, the measuring child, and the worker that claims rounds."""
