"""One decoding step of a language model, on a vocabulary that is sharded over four devices.

Each request has its own frequency penalty, temperature, top-k and top-p. No device sorts or gathers
the vocabulary. The set of tokens that can be sampled is checked against a float64 sort.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxops

VOCABULARY_SIZE, AXIS = 1 << 15, "vocabulary"
REQUESTS = {
    "penalty": np.float32([0, 0.5, 2, 1]),
    "temperature": np.float32([1, 0.5, 2, 1]),
    "k": np.int32([50, VOCABULARY_SIZE, 1000, 1]),
    "p": np.float32([0.9, 0.95, 0.5, 1]),
}


def decode_shard(key, logits, history, requests):
    """Returns the next tokens, and this shard of the logits that they are sampled from."""
    shard_index, shard_size = lax.axis_index(AXIS), logits.shape[1]
    # Padding, and the tokens of other shards, are out of range.
    counts = jaxops.number_count(history - shard_index * shard_size, shard_size, axis=1)
    logits = (logits - requests["penalty"][:, None] * counts) / requests["temperature"][:, None]
    keywords = dict(keepdims=True, axis_name=AXIS)
    is_kept = logits >= jaxops.kth_value(logits, requests["k"], largest=True, **keywords)
    threshold = jaxops.top_p_threshold(logits, requests["p"], where=is_kept, **keywords)
    logits = jnp.where(logits >= threshold, logits, -jnp.inf)
    noise = jax.random.gumbel(jax.random.fold_in(key, shard_index), logits.shape)
    return jaxops.top_k(logits + noise, 1, axis_name=AXIS).indices[:, 0], logits


def find_allowed_tokens(logits, history, penalty, temperature, k, p):
    counts = np.bincount(history[history >= 0], minlength=VOCABULARY_SIZE)
    logits = (np.float64(logits) - penalty * counts) / temperature
    order = np.argsort(-logits)[:k]
    sums = np.cumsum(np.exp(logits[order] - logits.max()))
    return set(order[: np.searchsorted(sums, p * sums[-1]) + 1].tolist())


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((4, VOCABULARY_SIZE), np.float32)
    history = np.argsort(-logits)[:, rng.integers(0, 20, 64)].astype(np.int32)
    history[1, 10:] = -1
    specs = dict(in_specs=(P(), P(None, AXIS), P(), P()), out_specs=(P(), P(None, AXIS)))
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), (AXIS,))):
        decode = jax.jit(jax.shard_map(decode_shard, **specs))
        sharded_logits = jax.device_put(logits, P(None, AXIS))
        outputs = decode(jax.random.key(0), sharded_logits, history, REQUESTS)
    for i, (token, row) in enumerate(zip(*jax.device_get(outputs), strict=True)):
        allowed = find_allowed_tokens(logits[i], history[i], *(x[i] for x in REQUESTS.values()))
        assert set(np.flatnonzero(row > -np.inf).tolist()) == allowed and token in allowed
        print(f"request {i}: token {token}, from {len(allowed)} candidates")


if __name__ == "__main__":
    main()
