"""Per-thread (SIMT) programming in Pallas Mosaic GPU, shared by the kernel families.

A Pallas scalar is one register in each thread. A scalar that derives from the thread index differs
between threads, so `pl.when`, `lax.cond` and `lax.while_loop` diverge as they do in CUDA. Kernels
use only scalars, flat refs and the primitives here. Constants must be Python or NumPy scalars,
because Pallas turns a captured `jax.Array` into a ref.

Only `support` can be imported without importing Pallas.
"""
