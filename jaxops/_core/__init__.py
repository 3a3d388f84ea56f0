"""The primitive, sharding, dispatch and validation. Nothing here depends on an algorithm."""
