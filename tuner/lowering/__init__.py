"""From a program to a ragged loop nest, for any back end: expression, then fused stages, then the nest."""
