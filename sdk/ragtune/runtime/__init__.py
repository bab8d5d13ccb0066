"""Bundles, and the runners that call their libraries."""
