"""FlashMLA's sparse forward and fla-core's NSA as steps. Importing this imports torch."""

from typing import Any

import jax
from torch import Tensor

from benchmarks.torch_step import TorchStep, to_jax
from benchmarks.workloads import Workload


class _ListedStep(TorchStep):
    """Both peers take heads after tokens, as JAX does, so each swaps those axes back."""

    def __init__(
        self, workload: Workload, mode: str, operands: Any, indices: jax.Array, d_output: jax.Array
    ) -> None:
        self._is_on_gpu, self._workload = workload.platform == "gpu", workload
        self._indices = self._take(indices).transpose(1, 2)
        super().__init__(workload, mode, (operands, d_output, None))

    def sampled_results(self, stride: int) -> list[jax.Array]:
        """Of every so many tokens, since whole ones would take seconds to pass through the host."""
        return [to_jax(x[:, :, ::stride]) for x in self._run()]


class FlashMlaSparseStep(_ListedStep):
    def attend(self, *operands: Tensor) -> Tensor:
        import flash_mla

        query, key = (x.transpose(1, 2)[0] for x in operands)
        output, *_ = flash_mla.flash_mla_sparse_fwd(
            query,
            key,
            self._indices[0],
            query.shape[-1] ** -0.5,
            self._workload.value_size,
            use_legacy=True,  # the only kernels for Hopper
        )
        return output[None].transpose(1, 2)


class FlaNsaStep(_ListedStep):
    """Only the branch over chosen blocks: `parallel_nsa` would also pool the keys and values."""

    def attend(self, *operands: Tensor) -> Tensor:
        from fla.ops.nsa.parallel import ParallelNSAFunction

        query, key, value = (x.transpose(1, 2) for x in operands)
        count, scale = self._indices.shape[-1], query.shape[-1] ** -0.5
        output = ParallelNSAFunction.apply(
            query, key, value, self._indices, count, self._workload.block_size, scale, None
        )
        return output.transpose(1, 2)
