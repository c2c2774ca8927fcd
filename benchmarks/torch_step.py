"""What the peers from PyTorch share. Importing this imports torch."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from benchmarks.foreign import ForeignStep
from benchmarks.workloads import Workload


class TorchStep(ForeignStep):
    """Torch's attention takes (batch, heads, tokens, channels), with any strides."""

    def __init__(self, workload: Workload, mode: str, inputs: Any) -> None:
        operands, d_output, _ = inputs
        self._is_training = mode == "training"
        self._is_on_gpu = workload.platform == "gpu"
        self._operands = [self._take(x).requires_grad_(self._is_training) for x in operands]
        self._d_output = self._take(d_output)
        # Torch compiles the forward, and then the backward, only as each first runs.
        self().block_until_ready()
        if self._is_on_gpu:
            torch.cuda.empty_cache()  # JAX cannot use what torch has cached

    @abc.abstractmethod
    def attend(self, *operands: Tensor) -> Tensor: ...

    def lay_out(self, x: Tensor) -> Tensor:
        """`x` comes with the heads of each token side by side in memory, as in JAX."""
        return x

    def __call__(self, *inputs: Any) -> "TorchStep":
        self._run()
        return self

    def block_until_ready(self) -> None:
        if self._is_on_gpu:
            torch.cuda.synchronize()

    def results(self) -> tuple[jax.Array, ...]:
        return tuple(map(to_jax, self._run()))

    def peak_and_scratch_bytes(self) -> tuple[int, int]:
        arguments = [*self._operands, self._d_output] if self._is_training else self._operands
        if self._is_on_gpu:
            torch.cuda.reset_peak_memory_stats()
        results = self._run()
        self.block_until_ready()
        scratch = 0  # torch counts it only on a GPU
        if self._is_on_gpu:
            scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return sum(x.nbytes for x in (*arguments, *results)) + scratch, scratch

    def _run(self) -> tuple[Tensor, ...]:
        output = self.attend(*self._operands)
        if not self._is_training:
            return (output,)
        return output, *torch.autograd.grad(output, self._operands, self._d_output)

    def _take(self, x: jax.Array) -> Tensor:
        """Through the host, so that no stream is shared, and as bytes, as NumPy lacks bfloat16."""
        as_bytes = torch.from_numpy(np.array(x, order="C").view(np.uint8))
        as_bytes = as_bytes.to("cuda" if self._is_on_gpu else "cpu")
        return self.lay_out(_swap_heads_and_tokens(as_bytes.view(getattr(torch, x.dtype.name))))


def _swap_heads_and_tokens(x: Tensor) -> Tensor:
    return x.transpose(1, 2) if x.ndim == 4 else x


def to_jax(x: Tensor) -> jax.Array:
    as_bytes = _swap_heads_and_tokens(x.detach()).contiguous().view(torch.uint8).cpu().numpy()
    return jnp.asarray(as_bytes.view(jnp.dtype(str(x.dtype).removeprefix("torch."))))
