"""The host's side of an FPGA accelerator: rounding, instructions, the driver and its transports."""
