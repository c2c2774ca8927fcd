"""mask.h, compiled for the host: `visible` against NumPy, and tile answers against `visible`."""

import ctypes
import itertools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

KERNELS = Path(__file__).parents[1] / "csrc" / "kernels"

WRAPPER = """
#include "mask.h"
using namespace jaxflash;

template <class Mask>
void ask(Mask mask, Span queries, Span keys, int* answers) {
  const Span seen = mask.keys_for(queries), seeing = mask.queries_for(keys);
  const int all[] = {mask.visible(queries.begin, keys.begin), mask.is_full(queries, keys),
                     seen.begin, seen.end, seeing.begin, seeing.end};
  for (int answer : all) *answers++ = answer;
}

extern "C" void answer(int causal, int query_length, int key_length, int offset, int q0, int q1,
                       int k0, int k1, int* answers) {
  const Sequence sequence = {query_length, key_length, offset};
  if (causal) return ask(Both<InBounds, Causal>(sequence), {q0, q1}, {k0, k1}, answers);
  ask(InBounds(sequence), {q0, q1}, {k0, k1}, answers);
}
"""


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    library = tmp_path_factory.mktemp("mask") / "mask.so"
    # -ftrapv turns an overflow into a crash instead of a lucky pass.
    flags = ["-std=c++17", "-shared", "-fPIC", "-ftrapv", f"-I{KERNELS}", "-o", str(library)]
    command = [os.environ.get("CXX", "c++"), *flags, "-xc++", "-"]
    subprocess.run(command, input=WRAPPER.encode(), check=True)
    answer = ctypes.CDLL(str(library)).answer

    def call(*arguments):
        answers = (ctypes.c_int * 6)()
        answer(*arguments, answers)
        return list(answers)

    return call


def spans(length):
    """Every span that starts inside the sequence, some of them overhanging it."""
    return [(begin, end) for begin in range(length) for end in range(begin + 1, length + 3)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(1, 1), (2, 5), (5, 2), (4, 4)])
def test_every_tile_of_every_offset(ask, causal, lengths):
    query_length, key_length = lengths
    query, key = np.ogrid[:query_length, : key_length + 2]
    for offset in [-(2**31), *range(-7, 8), 2**31 - 1]:
        visible = (key < key_length) & ((key <= query + offset) | (not causal))
        for (q0, q1), (k0, k1) in itertools.product(spans(query_length), spans(key_length)):
            corner, is_full, *hulls = ask(causal, *lengths, offset, q0, q1, k0, k1)
            assert corner == visible[q0, k0]
            assert is_full == visible[q0:q1, k0:k1].all()
            assert list(range(*hulls[2:])) == list(np.flatnonzero(visible[:, k0:k1].any(1)))
            seen = np.flatnonzero(visible[q0:q1].any(0))
            assert set(seen) <= set(range(*hulls[:2])) <= set(range(key_length))
            if q1 <= query_length:
                assert list(range(*hulls[:2])) == list(seen)
