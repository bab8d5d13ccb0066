"""`ragtune bench` on a GPU. Both sides' inputs are on the device already, and only kernels are timed."""
