"""Bundles in other programs. Each module imports its own library, so `import ragtune` pays for none of them."""
