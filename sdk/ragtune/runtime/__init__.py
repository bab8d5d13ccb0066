"""Bundles, and the executors that run their libraries."""
