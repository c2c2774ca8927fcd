"""Which GPU kernels a problem takes, so that a test can be sure of what it covers."""

import contextlib

import jax
import pytest

from jaxflash._backends.cuda import registry
from jaxflash._backends.cuda.jit import build


@contextlib.contextmanager
def chosen_kernels():
    """Gives a set, to which it adds the name of each kernel that is lowered."""
    names, choose = set(), registry.choose

    def choose_and_note(*arguments):
        kernel = choose(*arguments)
        names.add(kernel.name)
        return kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "choose", choose_and_note)
        yield names


def lowered_marks(function, *arguments):
    """The names of the kernels that Hopper would run, and each "member=value" of their Configs."""
    found = set()

    def note(kernel, *_):
        found.add(kernel.function.rpartition(":")[2])
        found.update(f"{member}={x}" for member, x in kernel.config.items())
        return b""

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXFLASH_ARCH", "sm_90a")
        patch.delenv("JAXFLASH_PORTABLE", raising=False)
        patch.setattr(build, "cubin", note)
        # A new function, so that no later call finds the empty kernels in JAX's caches.
        jax.jit(lambda *x: function(*x)).trace(*arguments).lower(lowering_platforms=("cuda",))
    return found
