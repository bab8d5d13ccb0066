"""A bundle as a C library. The `.c` files here are the same for every bundle, and `table.h` is what differs."""

from ragtune.integrations.c.exporting import export

__all__ = ["export"]
