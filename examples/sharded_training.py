"""Trains one attention layer with data and tensor parallelism, on an explicit mesh.

    python examples/sharded_training.py --steps 100

The layer learns to repeat the token before each one. Devices split the batch along the mesh's
"data" axis, and the heads with their weights along "model". Where there is only a CPU, it stands in
for four devices.
"""

import argparse
import re
from collections import Counter
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxflash

VOCABULARY, LENGTH, WIDTH = 32, 16, 64
HEADS, KEY_HEADS, HEAD_SIZE = 4, 2, 32
EXAMPLES_PER_SHARD = 8

WEIGHTS = {
    "tokens": ((VOCABULARY, WIDTH), P()),
    "positions": ((LENGTH, WIDTH), P()),
    "query": ((WIDTH, HEADS, HEAD_SIZE), P(None, "model")),
    "key": ((WIDTH, KEY_HEADS, HEAD_SIZE), P(None, "model")),
    "value": ((WIDTH, KEY_HEADS, HEAD_SIZE), P(None, "model")),
    "output": ((HEADS, HEAD_SIZE, VOCABULARY), P("model")),
}
OPTIMIZER = optax.adam(1e-2)

Weights = dict[str, jax.Array]


def mean_loss(weights: Weights, tokens: jax.Array) -> jax.Array:
    one_hot = jax.nn.one_hot(tokens, VOCABULARY)
    x = one_hot @ weights["tokens"] + weights["positions"]
    query, key, value = (
        jnp.einsum("btw,wnh->btnh", x, weights[name]).astype(jnp.bfloat16)
        for name in ("query", "key", "value")
    )
    # Each device attends with its own examples and heads, and sends nothing.
    heads = jaxflash.dot_product_attention(query, key, value, is_causal=True)
    logits = jnp.einsum("btnh,nhv->btv", heads, weights["output"], out_sharding=P("data"))
    return -(jax.nn.log_softmax(logits[:, 1:]) * one_hot[:, :-1]).sum(-1).mean()


@jax.jit(donate_argnums=(0, 1))
def train_step(
    weights: Weights, state: optax.OptState, tokens: jax.Array
) -> tuple[optax.Params, optax.OptState, jax.Array]:
    loss, gradients = jax.value_and_grad(mean_loss)(weights, tokens)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


def main(argv: Sequence[str] | None = None) -> list[float]:
    """Returns the loss at each step."""
    parser = argparse.ArgumentParser(description="A data- and tensor-parallel training step.")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args(argv)

    model_shards = KEY_HEADS if jax.device_count() % KEY_HEADS == 0 else 1
    mesh = jax.make_mesh((jax.device_count() // model_shards, model_shards), ("data", "model"))
    print(f"{dict(mesh.shape)} of {jax.devices()[0].device_kind}")
    rng = np.random.default_rng(0)

    def draw_tokens() -> jax.Array:
        shape = EXAMPLES_PER_SHARD * mesh.shape["data"], LENGTH
        return jax.device_put(rng.integers(VOCABULARY, size=shape, dtype=np.int32), P("data"))

    with jax.set_mesh(mesh):
        weights = {
            name: jax.device_put(rng.standard_normal(shape, np.float32) / 8, spec)
            for name, (shape, spec) in WEIGHTS.items()
        }
        state = jax.jit(OPTIMIZER.init)(weights)
        step = train_step.lower(weights, state, draw_tokens()).compile()
        transfers = re.findall(r" (all-\w+|collective-\w+)[\w-]*\(", step.as_text() or "")
        print("Collectives in a step:", dict(Counter(transfers)))

        losses = []
        for number in range(1, args.steps + 1):
            weights, state, loss = step(weights, state, draw_tokens())
            losses.append(float(loss))
            if number % 20 == 0:
                print(f"step {number}/{args.steps}  loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main()
