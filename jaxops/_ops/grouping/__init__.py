"""`group_by` and `align_groups`."""
