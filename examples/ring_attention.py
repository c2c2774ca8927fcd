"""Causal attention over one sequence that is sharded over all devices, checked against one device.

    python examples/ring_attention.py --length 4096

Where there is only a CPU, it stands in for four devices.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash

TOLERANCE = 2 * float(jnp.finfo(jnp.bfloat16).eps)  # of an array's largest element


def output_and_gradients(
    attention: Callable[..., jax.Array], *arrays: jax.Array
) -> dict[str, np.ndarray]:
    @jax.jit
    def step(query: jax.Array, key: jax.Array, value: jax.Array, d_output: jax.Array) -> tuple:
        output, pullback = jax.vjp(attention, query, key, value)
        return output, *pullback(d_output)

    results = zip(("output", "dq", "dk", "dv"), step(*arrays), strict=True)
    return {name: np.asarray(x, np.float32) for name, x in results}


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the largest difference in each result, as a share of its largest element."""
    parser = argparse.ArgumentParser(description="Ring attention, checked against one device.")
    parser.add_argument("--length", type=int, default=512, help="tokens on each device")
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--head-size", type=int, default=64)
    args = parser.parse_args(argv)

    mesh = jax.make_mesh((jax.device_count(),), ("tokens",))
    by_tokens = jax.P(None, "tokens")
    shape = 2, mesh.size * args.length, args.heads, args.head_size
    arrays = list(np.random.default_rng(0).standard_normal((4, *shape)).astype(jnp.bfloat16))
    print(f"{shape[1]} tokens over {mesh.size} x {jax.devices()[0].device_kind}")

    @jax.shard_map(mesh=mesh, in_specs=by_tokens, out_specs=by_tokens)
    def ring(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return jaxflash.ring_attention(query, key, value, axis_name="tokens", is_causal=True)

    found = output_and_gradients(ring, *jax.device_put(arrays, jax.NamedSharding(mesh, by_tokens)))
    one_device = partial(jaxflash.dot_product_attention, is_causal=True)
    expected = output_and_gradients(one_device, *arrays)

    errors = {
        name: float(abs(found[name] - x).max() / abs(x).max()) for name, x in expected.items()
    }
    for name, error in errors.items():
        print(f"{name:>6} differs from one device's by {error:.1e} of its largest element")
        if not error < TOLERANCE:
            raise SystemExit(f"That is more than rounding explains ({TOLERANCE:.1e}).")
    return errors


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main()
