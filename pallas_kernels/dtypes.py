"""The dtypes that the kernels read."""

import jax.numpy as jnp
import numpy as np


def get_unsupported_dtype_reason(*dtypes: np.dtype) -> str | None:
    for dtype in dtypes:
        if dtype.char not in "?bBhHiIlLqQefd" and dtype != jnp.bfloat16:
            return f"it does not read {dtype}"
    return None
