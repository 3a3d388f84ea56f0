"""Greedy CTC decoding of a batch, and lengths and positions from packed segment ids.

The text is the description of scikit-learn's digits. The frames that spell it are synthetic.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import jaxops

BLANK, FRAME_COUNT = 0, 320


@jax.jit
def decode_ctc(logits, lengths):
    ids = logits.argmax(-1)
    is_valid = jnp.arange(ids.shape[1]) < lengths[:, None]
    runs = jaxops.run_length_encode(ids, where=is_valid & (ids != BLANK))
    return runs.values, runs.num_runs


@jax.jit
def unpack_segments(segment_ids):
    """Each segment's length, and each token's position in its segment. Id 0 is padding."""
    runs = jaxops.run_length_encode(segment_ids, where=segment_ids != 0)
    positions = jnp.arange(segment_ids.shape[1]) - jnp.take_along_axis(runs.starts, runs.inverse, 1)
    return runs.counts, jnp.where(segment_ids != 0, positions, 0)


def pad_rows(rows):
    return np.array([np.pad(row, (0, FRAME_COUNT - len(row))) for row in rows])


def main():
    rng = np.random.default_rng(0)
    lines = [line.strip().encode() for line in load_digits().DESCR.splitlines() if len(line) > 60]

    # Each letter lasts a frame or two, and a blank follows it.
    frames = [
        [i for letter in line for i in [letter] * rng.integers(1, 3) + [BLANK]] for line in lines
    ]
    logits = 9 * np.eye(256)[pad_rows(frames)] + rng.random((len(lines), FRAME_COUNT, 256))
    letters, counts = jax.device_get(decode_ctc(logits, np.array([len(row) for row in frames])))
    decoded = [bytes(row[:count].tolist()) for row, count in zip(letters, counts, strict=True)]
    assert decoded == lines
    print(f"decoded {len(lines)} lines; the first: {decoded[0].decode()}")

    # Pack each line's words into a row.
    words = [line.split() for line in lines]
    segment_ids = pad_rows([[i for i, word in enumerate(row, 1) for _ in word] for row in words])
    lengths, positions = unpack_segments(segment_ids)
    np.testing.assert_array_equal(lengths, pad_rows([list(map(len, row)) for row in words]))
    expected_positions = [
        list(itertools.chain(*(range(len(word)) for word in row))) for row in words
    ]
    np.testing.assert_array_equal(positions, pad_rows(expected_positions))
    print(f"its words have lengths {lengths[0, : len(words[0])]}")


if __name__ == "__main__":
    main()
