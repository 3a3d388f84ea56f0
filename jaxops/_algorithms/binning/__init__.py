"""Computes a histogram's range, edges and threshold table."""
