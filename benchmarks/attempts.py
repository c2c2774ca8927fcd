"""Lets one runner fail without the rest of its row."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from benchmarks.results import Row, is_ours
from benchmarks.runners import Skip

Result = TypeVar("Result")

# Told whose work begins, or None for the harness's own, so that a crash or a hang can be blamed.
Announce = Callable[[str | None], None]

# As JAX, torch and the CUDA libraries put it.
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|ALLOC_FAILED|out.?of.?memory", re.IGNORECASE)


def is_out_of_memory(error: Exception) -> bool:
    """Reads its causes too, since compilers wrap the errors of what they tune."""
    return bool(_OUT_OF_MEMORY.search("".join(traceback.format_exception(error, limit=0))))


def unheard(runner: str | None) -> None:
    """For a process that nobody watches."""


@dataclass
class Attempts:
    row: Row
    device: Any
    announce: Announce

    def make(self, runner: str, work: Callable[..., Result], *arguments: Any) -> Result | None:
        """None for a runner that is out of the row, or that falls out now. The row says why."""
        if self.row.is_out(runner):
            return None
        self.announce(runner)
        result = None
        try:
            result = work(*arguments)
        except Exception as error:
            self._note(runner, error)
            # A kernel's fault spoils a GPU for the whole process. Then this raises too.
            np.asarray(jax.device_put(np.zeros(1), self.device))
        self.announce(None)
        return result

    def _note(self, runner: str, error: Exception) -> None:
        if isinstance(error, Skip | NotImplementedError) and not is_ours(runner):
            self.row.skipped[runner] = _first_line(str(error) or "not implemented")
        else:
            reason = f"{type(error).__name__}: {error}"
            self.row.note_fault(runner, reason if is_ours(runner) else _first_line(reason))
            self.row.may_lack_memory |= is_out_of_memory(error)


def _first_line(text: str) -> str:
    return text.splitlines()[0][:160]
