"""De-duplicates token ids before an embedding lookup, and sums the gradients per distinct id.

The tokens are the words of Python's built-in documentation. The sparse training step reads and
updates each distinct row once, and is checked against a dense step with JAX's own gradient. Last,
it finds words by their 32-bit hashes, and ranks their neighbours.
"""

import re
import zlib
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

BATCH_SIZE, SEQUENCE_LENGTH, FEATURE_COUNT = 32, 128, 16
STEP_COUNT, LEARNING_RATE, PADDING = 12, 30.0, -1
MAX_UNIQUE_COUNT = 1280  # the rows fetched per step


def load_batches():
    """Returns `[STEP_COUNT, BATCH_SIZE, SEQUENCE_LENGTH]` padded ids, and the vocabulary."""
    words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
    vocabulary, ids = np.unique(words, return_inverse=True)
    batches = np.resize(ids.astype(np.int32), (STEP_COUNT, BATCH_SIZE, SEQUENCE_LENGTH))
    lengths = np.random.default_rng(0).integers(64, SEQUENCE_LENGTH, (STEP_COUNT, BATCH_SIZE, 1))
    return np.where(np.arange(SEQUENCE_LENGTH) < lengths, batches, PADDING), vocabulary


def compute_loss(embeddings, tokens):
    """Skip-gram: a word should score high with the next one, and low with another sequence's."""
    negatives, is_token = jnp.roll(embeddings, 1, 0), tokens != PADDING
    next_scores = (embeddings[:, :-1] * embeddings[:, 1:]).sum(-1)
    negative_scores = (embeddings * negatives).sum(-1)
    next_loss = jax.nn.softplus(-next_scores).mean(where=is_token[:, 1:])
    has_negative = is_token & jnp.roll(is_token, 1, 0)
    return next_loss + jax.nn.softplus(negative_scores).mean(where=has_negative)


@jax.jit
def apply_sparse_step(table, tokens):
    vocabulary_size = len(table)
    unique = jaxops.unique_all(
        tokens, size=MAX_UNIQUE_COUNT, fill_value=vocabulary_size, upper_range=vocabulary_size
    )
    rows = table.at[unique.values].get(mode="fill", fill_value=0)
    loss, token_gradients = jax.value_and_grad(compute_loss)(rows[unique.inverse], tokens)
    row_gradients = jaxops.segment_reduce(token_gradients, unique.inverse, MAX_UNIQUE_COUNT)
    table = table.at[unique.values].add(-LEARNING_RATE * row_gradients, mode="drop")
    return table, loss, unique.num_unique


@jax.jit
def apply_dense_step(table, tokens):
    return table - LEARNING_RATE * jax.grad(lambda x: compute_loss(x[tokens], tokens))(table)


def hash_words(words):
    return np.uint32([zlib.crc32(word.encode()) for word in words])


@jax.jit
def rank_neighbours(table, hashes, queries, excluded):
    """Each query's row, or -1; and all rows by descending score, the `excluded` ones last."""
    rows = jaxops.index_of(hashes, queries)
    scores = jnp.where(jaxops.isin(hashes, excluded), -jnp.inf, table[rows] @ table.T)
    return rows, jaxops.argsort(scores, descending=True)


def print_neighbours(table, vocabulary):
    words, excluded = ["class", "notaword"], ["class", "the", "a"]
    rows, order = rank_neighbours(table, *map(hash_words, (vocabulary, words, excluded)))
    assert rows.tolist() == [vocabulary.tolist().index("class"), -1]
    neighbours = order[0, : -len(excluded)]
    assert set(vocabulary[neighbours]) == set(vocabulary) - set(excluded)
    assert np.diff(table[neighbours] @ table[rows[0]]).max() < 1e-5
    print("nearest to 'class':", *vocabulary[neighbours[:5]])


def main():
    batches, vocabulary = load_batches()
    table = expected = 0.3 * jax.random.normal(jax.random.key(0), (len(vocabulary), FEATURE_COUNT))
    for step, tokens in enumerate(batches):
        table, loss, unique_count = apply_sparse_step(table, tokens)
        expected, ids = apply_dense_step(expected, tokens), tokens[tokens != PADDING]
        # `num_unique` is the true number, so it shows whether `size` cut anything off.
        assert unique_count == len(set(ids)) <= MAX_UNIQUE_COUNT
        print(f"step {step}: loss {loss:.4f}, {unique_count} rows for {ids.size} tokens")
    np.testing.assert_allclose(table, expected, atol=1e-4)
    print_neighbours(table, vocabulary)


if __name__ == "__main__":
    main()
