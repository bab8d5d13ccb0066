"""Tuning a model to a quality.

samples    the user's texts as two batches, one to search on and one to confirm with, and float32's outputs for them
fidelity   how far other outputs lie from those
menu       every way to make each of a model's calls, and a plan, which picks among them
compiling  from a graph to its menu
search     the fastest plan that keeps the quality, from what a board measures
"""
