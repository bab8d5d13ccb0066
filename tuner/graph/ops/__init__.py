"""The operators of graphs. Every module here is imported, and registers its own."""
