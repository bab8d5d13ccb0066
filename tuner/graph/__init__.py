"""Whole models: front ends give a graph, passes rewrite it, and each fused group becomes an expression to tune."""
