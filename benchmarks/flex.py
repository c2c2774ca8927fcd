"""PyTorch's compiled `flex_attention` as a step. Importing this imports torch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch._dynamo.config
import torch._inductor.config
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.foreign import ForeignStep
from benchmarks.torch_functions import make_block_mask, score_mod_maker
from benchmarks.workloads import Workload

# Every row is one more compilation of the same function, and the default allows only 8.
torch._dynamo.config.recompile_limit = 256
# A row has few kernels, and a pool of workers could still be starting while rows are timed.
torch._inductor.config.compile_threads = 1

# With `fullgraph`, what cannot be compiled raises, and is not timed in its slow eager form.
_attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)


class FlexStep(ForeignStep):
    def __init__(self, workload: Workload, mode: str, inputs: Any) -> None:
        operands, d_output, _ = inputs
        self._is_training = mode == "training"
        self._is_on_gpu = workload.platform == "gpu"
        device = "cuda" if self._is_on_gpu else "cpu"
        self._operands = [_to_torch(x, device).requires_grad_(self._is_training) for x in operands]
        self._d_output = _to_torch(d_output, device)
        self._make_score_mod = score_mod_maker(workload, mode, device)
        self._options: dict[str, Any] = dict(
            block_mask=make_block_mask(workload, device),
            enable_gqa=workload.key_heads != workload.heads,
        )
        if workload.score_function == "t5_bias":  # three stages of its reads outgrow an H100
            self._options["kernel_options"] = dict(num_stages=2)
        # Torch compiles the forward, and then the backward, only as each first runs.
        self().block_until_ready()
        if self._is_on_gpu:
            torch.cuda.empty_cache()  # JAX cannot use what building the mask left cached

    def __call__(self, *inputs: Any) -> "FlexStep":
        self._run()
        return self

    def block_until_ready(self) -> None:
        if self._is_on_gpu:
            torch.cuda.synchronize()

    def results(self) -> tuple[jax.Array, ...]:
        return tuple(map(_to_jax, self._run()))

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
        query, key, value, *learned = self._operands
        score_mod = self._make_score_mod(*learned)
        output = _attend(query, key, value, score_mod=score_mod, **self._options)
        if not self._is_training:
            return (output,)
        return output, *torch.autograd.grad(output, self._operands, self._d_output)


def _swap_heads_and_tokens(x: Tensor) -> Tensor:
    return (x.transpose(1, 2) if x.ndim == 4 else x).contiguous()


def _to_torch(x: jax.Array, device: str) -> Tensor:
    """Through the host, so that no stream is shared, and as bytes, since NumPy lacks bfloat16."""
    as_bytes = torch.from_numpy(np.array(x, order="C").view(np.uint8))
    return _swap_heads_and_tokens(as_bytes.to(device).view(getattr(torch, x.dtype.name)))


def _to_jax(x: Tensor) -> jax.Array:
    as_bytes = _swap_heads_and_tokens(x.detach()).view(torch.uint8).cpu().numpy()
    return jnp.asarray(as_bytes.view(jnp.dtype(str(x.dtype).removeprefix("torch."))))
