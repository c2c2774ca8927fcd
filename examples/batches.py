"""Endless random batches for train_gpt.py: windows of one text, or rows of packed documents."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Integer arrays shaped (batch, length)."""

    tokens: Any
    targets: Any
    positions: Any
    segment_ids: Any = None  # each token's document within its row, or -1 for padding


def windows(text: bytes, count: int, length: int, seed: int) -> Iterator[Batch]:
    tokens, rng = np.frombuffer(text, np.uint8), np.random.default_rng(seed)
    positions = np.tile(np.arange(length, dtype=np.int32), (count, 1))
    while True:
        places = rng.integers(len(tokens) - length, size=(count, 1)) + positions
        yield Batch(tokens[places].astype(np.int32), tokens[places + 1].astype(np.int32), positions)


def pack(documents: Sequence[bytes], length: int) -> list[list[bytes]]:
    """Fills each row with the longest documents that fit. One that is too long is cut up first.

    A document takes one place fewer than it has bytes, since its last is only a target.
    """
    pieces = [x[i : i + length + 1] for x in documents for i in range(0, len(x) - 1, length)]
    pieces.sort(key=len)
    rows = []
    while pieces:
        row, room = [], length
        while fitting := bisect.bisect_right(pieces, room + 1, key=len):
            row.append(pieces.pop(fitting - 1))
            room -= len(row[-1]) - 1
        rows.append(row)
    return rows


def lay_out(rows: Sequence[Sequence[bytes]], length: int) -> Batch:
    """Each document is shifted by itself, so that no target lies across a boundary."""
    tokens, targets, positions = np.zeros((3, len(rows), length), np.int32)
    segment_ids = np.full((len(rows), length), -1, np.int32)
    for index, row in enumerate(rows):
        start = 0
        for number, document in enumerate(row):
            values, size = np.frombuffer(document, np.uint8), len(document) - 1
            span = index, slice(start, start + size)
            tokens[span], targets[span] = values[:-1], values[1:]
            positions[span], segment_ids[span] = np.arange(size), number
            start += size
    return Batch(tokens, targets, positions, segment_ids)


def random_rows(rows: Batch, count: int, seed: int) -> Iterator[Batch]:
    rng = np.random.default_rng(seed)
    while True:
        chosen = rng.integers(len(rows.tokens), size=count)
        yield Batch(*(x[chosen] for x in rows))
