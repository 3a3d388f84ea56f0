"""Compiles and simulates GPU kernels on a machine without a GPU."""
