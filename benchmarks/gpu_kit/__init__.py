"""A kit for a borrowed NVIDIA GPU. `__main__` packs it, and `run` is what it does there."""
