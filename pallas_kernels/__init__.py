"""The GPU kernels of jaxops, one package per kernel family. Internal: use them through `jaxops`.

A family's `__init__.py` lists its `Kernel`s. Importing it does not import Pallas.
"""
