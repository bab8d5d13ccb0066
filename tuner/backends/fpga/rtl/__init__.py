"""The two accelerators, in Amaranth. Only a build imports this."""
