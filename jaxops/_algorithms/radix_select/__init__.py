"""Finds the elements at given ranks."""
