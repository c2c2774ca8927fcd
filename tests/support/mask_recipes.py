"""Descriptions of structured masks, and their meaning in NumPy. No code is shared with jaxflash."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Recipe:
    """`kind` is a function of `jaxflash.masks`, or "array", "function", "and", "or" or "not"."""

    kind: str
    arguments: tuple = ()

    def __and__(self, other):
        return Recipe("and", (self, other))

    def __or__(self, other):
        return Recipe("or", (self, other))

    def __invert__(self):
        return Recipe("not", (self,))

    def build(self, masks):
        """Follows the recipe with the functions of the module `masks`."""
        if self.kind in ("and", "or"):
            first, second = (part.build(masks) for part in self.arguments)
            return first & second if self.kind == "and" else first | second
        if self.kind == "not":
            return ~self.arguments[0].build(masks)
        if self.kind == "array":
            return self.arguments[0]
        if self.kind == "function":
            return self.arguments[0]()
        return getattr(masks, self.kind)(*self.arguments)

    def visible(self, positions, key_length):
        """Booleans that broadcast to the scores. `positions` is (batch, 1, query length, 1)."""
        keys = np.arange(key_length)
        match self.kind, *self.arguments:
            case "and", first, second:
                return first.visible(positions, key_length) & second.visible(positions, key_length)
            case "or", first, second:
                return first.visible(positions, key_length) | second.visible(positions, key_length)
            case "not", inner:
                return ~inner.visible(positions, key_length)
            case "array", values:
                return np.asarray(values)
            case "function", _, formula, heads:
                batch, head = np.ix_(range(len(positions)), range(heads), [0], [0])[:2]
                return formula(batch, head, positions, keys)
            case ("causal",):
                return keys <= positions
            case "window", left, right:
                first = -np.inf if left is None else positions - int(left)
                last = np.inf if right is None else positions + int(right)
                return (first <= keys) & (keys <= last)
            case "chunks", size:
                first = positions - positions % size
                return (first <= keys) & (keys < first + size)
            case "prefix", lengths:
                return keys < np.reshape(lengths, (-1, 1, 1, 1))
            case "segments", ids:
                query_ids, key_ids = ids if isinstance(ids, tuple) else (ids, ids)
                query_ids, key_ids = query_ids[..., None, :, None], key_ids[..., None, None, :]
                return (query_ids == key_ids) & (key_ids >= 0)
            case "blocks", layout, size:
                rows, cols = np.broadcast_to(size, 2)
                expanded = layout.repeat(rows, -2)[..., : positions.shape[2], :]
                return expanded.repeat(cols, -1)[..., :key_length]
        raise ValueError(f"no such mask: {self}")


def function(build, formula, heads=1):
    """`build()` gives the mask under test, and `formula(batch, head, query, key)` is in NumPy."""
    return Recipe("function", (build, formula, heads))


def _maker(kind):
    return lambda *arguments: Recipe(kind, arguments)


array, blocks, causal, chunks, prefix, segments, window = map(
    _maker, ("array", "blocks", "causal", "chunks", "prefix", "segments", "window")
)
