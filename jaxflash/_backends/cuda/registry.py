"""Every GPU kernel, by pass. Each pass takes the first that supports the call and suits it."""

from typing import Any

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm80 import backward as sm80_backward
from jaxflash._backends.cuda.sm80 import bias_gradient as sm80_bias_gradient
from jaxflash._backends.cuda.sm80 import forward as sm80_forward
from jaxflash._backends.cuda.sm80 import latent_forward as sm80_latent_forward
from jaxflash._backends.cuda.sm80 import query_gradient as sm80_query_gradient
from jaxflash._backends.cuda.sm80 import short_backward, short_forward
from jaxflash._backends.cuda.sm90 import (
    backward,
    backward_few_keys,
    backward_tangent,
    bias_gradient,
    forward,
    forward_fp8,
    forward_low_precision,
    latent_forward,
    listed_backward,
    listed_block_backward,
    query_gradient,
    sliced_backward,
    sliced_forward,
    tangent,
)

KERNELS: dict[str, tuple[Kernel[Any], ...]] = {
    "forward": (
        short_forward.KERNEL,
        forward_low_precision.KERNEL,
        forward_fp8.KERNEL,
        sm80_latent_forward.KERNEL,
        latent_forward.KERNEL,
        forward.KERNEL,
        sliced_forward.KERNEL,
        sm80_forward.KERNEL,
    ),
    "backward": (
        short_backward.KERNEL,
        backward_few_keys.KERNEL,
        backward.KERNEL,
        sliced_backward.KERNEL,
        sm80_backward.KERNEL,
    ),
    # What a backward kernel may leave to others.
    "query_gradient": (query_gradient.KERNEL, sm80_query_gradient.KERNEL),
    "bias_gradient": (bias_gradient.KERNEL, sm80_bias_gradient.KERNEL),
    # Where this has no kernel, the backward runs on copies of the listed keys.
    "listed_backward": (listed_block_backward.KERNEL, listed_backward.KERNEL),
    # Where this has none, the forward runs, and then its tangent.
    "forward_with_tangent": (tangent.WITH_FORWARD,),
    # Where these have no kernel, plain JAX runs.
    "tangent": (tangent.KERNEL,),
    "backward_tangent": (backward_tangent.KERNEL,),
}


def supports(pass_name: str) -> frozenset[str]:
    """The needs that any of its kernels meets."""
    return frozenset().union(*(kernel.supports for kernel in KERNELS[pass_name]))


def find(pass_name: str, request: Request) -> Kernel[Any] | None:
    return next((kernel for kernel in KERNELS[pass_name] if kernel.takes(request)), None)


def choose(pass_name: str, request: Request) -> Kernel[Any]:
    if kernel := find(pass_name, request):
        return kernel
    raise NotImplementedError(
        f"No GPU kernel for the {pass_name} pass takes all of "
        f"{', '.join(sorted(request.call.needs))} at head size {request.widest} on "
        f'{request.card.architecture}. Leave an option out, or pass `implementation="xla"`.'
    )
