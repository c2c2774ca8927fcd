"""`jax.export` for programs that hold our custom calls."""

import jax

TARGETS = {"jaxflash_cpu_forward", "jaxflash_cpu_backward", "jaxflash_cuda_launch"}
ALLOWED = [jax.export.DisabledSafetyCheck.custom_call(name) for name in sorted(TARGETS)]


def export_for(backend, jitted):
    platform = "cuda" if backend == "gpu" else "cpu"
    return jax.export.export(jitted, platforms=[platform], disabled_checks=ALLOWED)
