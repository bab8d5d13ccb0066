"""The operator definitions of flashinfer-bench, each as one ragtune kernel, checked against its own reference."""
