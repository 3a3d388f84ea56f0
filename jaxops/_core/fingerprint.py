"""Identifies a computation that XLA requests through a callback, for compilation cache keys."""

import functools
import hashlib
import pathlib

import pallas_kernels


@functools.cache
def _hash_source_files() -> str:
    digest = hashlib.sha256()
    for package in (pathlib.Path(__file__).parents[1], pathlib.Path(*pallas_kernels.__path__)):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def compute_fingerprint(parameters: object) -> str:
    """A hash of `repr(parameters)` and of the library's source, equal in every process."""
    return hashlib.sha256(f"{_hash_source_files()}{parameters!r}".encode()).hexdigest()
