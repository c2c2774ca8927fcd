"""Which GPU the kernels are for."""

import os

import jax

HOPPER = "sm_90a"


def architecture() -> str:
    if setting := os.environ.get("JAXFLASH_ARCH"):
        if setting not in ("sm_90", HOPPER):
            raise ValueError(
                f"JAXFLASH_ARCH is {setting!r}, but jaxflash has kernels for Hopper GPUs only. "
                f"Set it to {HOPPER!r}, or unset it."
            )
        return HOPPER
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise RuntimeError(
            "jaxflash is lowering for CUDA, but finds no GPU to compile for. "
            f"Set JAXFLASH_ARCH={HOPPER} to lower without one."
        ) from error
    if not any(device.compute_capability == "9.0" for device in devices):
        raise NotImplementedError(
            f"The GPU is a {devices[0].device_kind} (compute capability "
            f"{devices[0].compute_capability}), but jaxflash has kernels for Hopper GPUs (9.0) "
            'only. Pass `implementation="xla"` on this one.'
        )
    return HOPPER
