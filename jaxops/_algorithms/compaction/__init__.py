"""The compaction family: flags elements, and writes the flagged ones in order."""
