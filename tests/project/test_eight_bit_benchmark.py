"""The benchmark of 8-bit caches and `low_precision` times only steps that agree."""

import re

import pytest

import jaxflash
from benchmarks import eight_bits
from benchmarks.eight_bits import Case


def test_it_times_only_steps_that_agree(on_cpu, brief_timer, monkeypatch):
    monkeypatch.setattr(eight_bits, "FIRST_WARMING_SECONDS", 0)
    paged, dense = Case(2, 1, 16, 2, 1, 16, page_size=4, value_dim=8), Case(2, 1, 16, 2, 1, 16)
    names = re.findall(r"(\w+) [\d.]+ ms", " ".join(map(eight_bits.compare, (paged, dense))))
    assert names == ["bfloat16", "int8", "float8_e4m3fn", "bfloat16", "low_precision"]
    monkeypatch.setattr(
        jaxflash, "dot_product_attention", lambda q, k, v, low_precision=0: q + low_precision
    )
    with pytest.raises(RuntimeError, match="outputs differ"):
        eight_bits.compare(dense)
