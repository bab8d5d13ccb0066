"""What the two GPU back ends share: the loop nest, the layout in memory, and the counting of work."""
