"""Score and mask functions: from jax.numpy to scalar programs, and on to plain JAX or C++."""
