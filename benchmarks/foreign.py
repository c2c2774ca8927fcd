"""What the harness needs of a peer that is not written in JAX, and so cannot be traced."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from benchmarks.workloads import Workload


class ForeignStep(abc.ABC):
    """It is wholly compiled, and holds its own copy of the inputs in the layout that it likes."""

    @abc.abstractmethod
    def __call__(self, *inputs: Any) -> Any:
        """Starts a step, and returns something that `jax.block_until_ready` can wait for."""

    @abc.abstractmethod
    def results(self) -> tuple[jax.Array, ...]:
        """Of one step, laid out as jaxflash's are."""

    @abc.abstractmethod
    def peak_and_scratch_bytes(self) -> tuple[int, int]: ...


class ForeignPeer(NamedTuple):
    # Takes a workload, a mode, and a function that makes the row's inputs.
    prepare: Callable[[Workload, str, Callable[[], Any]], ForeignStep]
