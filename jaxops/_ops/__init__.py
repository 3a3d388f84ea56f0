"""The public ops, a package for each. Its `api.py` has the docstrings and the validation."""
