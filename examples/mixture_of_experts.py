"""An expert-parallel mixture of experts with top-1 and top-2 routing, trained on digits.

Each device holds a shard of the tokens and two experts. Tokens travel to their experts and back
through `all_to_all`, and every result is checked against a dense layer.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from sklearn.datasets import load_digits

import jaxops

EXPERTS_PER_DEVICE, BLOCK_SIZE = 2, 32
AXIS = "device"


def route_tokens(router, x, is_valid, k):
    """Returns gates and expert ids, `[k, tokens]`, and each expert's capacity on this device.

    Earlier ids win capacity, so the transpose makes every first choice win over every second one.
    """
    gates, ids = lax.top_k(jax.nn.softmax(x @ router), k)
    return gates.T, jnp.where(is_valid, ids.T, -1), int(1.25 * ids.size / router.shape[1])


def take_rows(x, indices):
    """`x[indices]`, with zeros where an index is -1."""
    return jnp.where(indices[..., None] >= 0, x[indices], 0)


def exchange(x):
    """Sends `x[i]` to device `i`."""
    return lax.all_to_all(x, AXIS, 0, 0)


def apply_local_experts(experts, x, sizes):
    """`x[i]` holds the tokens from device `i`: `sizes[i, e]` for each expert `e`, then padding."""
    expert_ids = jnp.broadcast_to(jnp.arange(EXPERTS_PER_DEVICE), sizes.shape)
    ids = jaxops.run_length_decode(expert_ids, sizes, size=x.shape[1], fill_value=-1)
    aligned = jaxops.align_groups(jaxops.group_by(ids, EXPERTS_PER_DEVICE), BLOCK_SIZE)
    # A grouped matmul: each block of tokens belongs to one expert.
    blocks = take_rows(x.reshape(ids.size, -1), aligned.order.reshape(-1, BLOCK_SIZE))
    outputs = blocks @ experts[aligned.block_groups]
    return take_rows(outputs.reshape(aligned.order.size, -1), aligned.inverse)


def apply_sparse_layer(params, x, is_valid, k):
    gates, ids, capacity = route_tokens(params["router"], x, is_valid, k)
    groups = jaxops.group_by(ids, params["router"].shape[1], capacity=capacity)
    # The experts of one device are adjacent in `order`. These offsets and sizes are also what
    # `lax.ragged_all_to_all` takes, which sends no padding but does not run on the CPU.
    sizes = groups.sizes.reshape(-1, EXPERTS_PER_DEVICE)
    send_sizes = sizes.sum(1)
    send_offsets = jnp.cumsum(send_sizes) - send_sizes
    sent = groups.order[send_offsets[:, None] + jnp.arange(EXPERTS_PER_DEVICE * capacity)]
    received = exchange(x[sent % len(x)])
    outputs = exchange(apply_local_experts(params["experts"], received, exchange(sizes)))
    devices = ids // EXPERTS_PER_DEVICE
    outputs = outputs[devices, groups.inverse - send_offsets[devices]]
    return jnp.where(groups.rank[..., None] >= 0, gates[..., None] * outputs, 0).sum(0)


def apply_dense_layer(params, x, is_valid, k):
    """The same layer without jaxops: every device applies every expert to each of its tokens."""
    gates, ids, capacity = route_tokens(params["router"], x, is_valid, k)
    experts = lax.all_gather(params["experts"], AXIS, tiled=True)
    chosen = jax.nn.one_hot(ids.ravel(), len(experts))
    kept = (chosen * (chosen.cumsum(0) <= capacity)).reshape(*ids.shape, -1)
    return jnp.einsum("kt,kte,td,edc->tc", gates, kept, x, experts)


def train(k, mesh, batch, token_count):
    sharded, replicated = jax.P(AXIS), jax.P()
    expert_count = EXPERTS_PER_DEVICE * mesh.size
    specs = {"router": replicated, "experts": sharded}

    @functools.partial(jax.jit, static_argnames="layer")
    def compute_gradients(params, layer, x, labels):
        @jax.shard_map(
            in_specs=(specs, sharded, sharded), out_specs=(replicated, (sharded, replicated))
        )
        def compute_loss(params, x, labels):
            logits = layer(params, x, labels >= 0, k)
            targets = jaxops.one_hot(labels, 10, allow_out_of_range=True)
            total = lax.psum(-(targets * jax.nn.log_softmax(logits)).sum(), AXIS)
            ids = route_tokens(params["router"], x, labels >= 0, k)[1]
            load = jaxops.number_count(ids, expert_count, axis_name=AXIS)
            # The load-balancing loss of the Switch Transformer.
            probabilities = jax.nn.softmax(x @ params["router"]) * (labels >= 0)[:, None]
            imbalance = expert_count * lax.psum(probabilities.sum(0), AXIS) @ (load / load.sum())
            return (total + 0.1 * imbalance) / token_count, (logits, load)

        return jax.value_and_grad(compute_loss, has_aux=True)(params, x, labels)

    rng = np.random.default_rng(0)
    shapes = {"router": (64, expert_count), "experts": (expert_count, 64, 10)}
    params = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    params = jax.device_put(params, specs)
    for step in range(41):
        (loss, (_, load)), gradients = sparse = jax.block_until_ready(
            compute_gradients(params, apply_sparse_layer, *batch)
        )
        if step % 20 == 0:
            dense = compute_gradients(params, apply_dense_layer, *batch)
            jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), sparse, dense)
            print(f"top-{k}, step {step}: loss {loss:.3f}, tokens per expert {load.tolist()}")
        params = jax.tree.map(lambda p, g: p - 2 * g, params, gradients)


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_default_matmul_precision", "highest")
    mesh = jax.make_mesh((jax.device_count(),), (AXIS,))
    digits = load_digits()
    padding = -len(digits.target) % (64 * mesh.size)
    batch = (
        np.pad(digits.data / 16, [(0, padding), (0, 0)]),
        np.pad(digits.target, (0, padding), constant_values=-1),
    )
    with jax.set_mesh(mesh):
        for k in (1, 2):
            train(k, mesh, jax.device_put(batch, jax.P(AXIS)), len(digits.target))
    print("outputs and gradients equal the dense layer's")


if __name__ == "__main__":
    main()
