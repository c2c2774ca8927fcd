"""One piece of the queries with one of the keys, as a call to the kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._api import call
from jaxflash._api.options import Options
from jaxflash._api.ring import functions, masks, reach
from jaxflash._api.ring.masks import Place
from jaxflash._functions.program import Traced
from jaxflash._rules import meshes, primitives
from jaxflash._spec import sequences
from jaxflash._spec.call import Call
from jaxflash._spec.layout import Sizes
from jaxflash._spec.operands import Operands
from jaxflash._spec.passes import Pass
from jaxflash._spec.spec import Spec


class Block(NamedTuple):
    """Query, key and value are the block's own. The rest counts in the whole sequence."""

    spec: Spec
    operands: Operands
    options: Options  # without what the sides hold
    lengths: list[Any]  # of the queries and of the keys, or None
    place: Place

    def if_seen(self, function: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        is_seen = reach.is_seen(self.options.mask, self.place, self._own_lengths(), self._sizes)
        return function() if is_seen is True else lax.cond(is_seen, function, otherwise)

    def run(self, pass_: Pass, **fields: Any) -> Any:
        """`fields` are those of the `Call` that the pass takes."""
        operands, spec = self._assemble()
        run = primitives.run_inline if self.options.settings.is_plain_jax else primitives.run
        return run(pass_, Call(spec, meshes.vary_alike(operands), **fields))

    @property
    def _sizes(self) -> Sizes:
        return Sizes.of(self.spec.layout, *self.operands[:3])

    def _own_lengths(self) -> list[Any]:
        pairs = zip(self.lengths, (self.place.queries, self.place.keys), strict=True)
        return [None if x is None else (x - span.start).clip(0, span.size) for x, span in pairs]

    def _assemble(self) -> tuple[Operands, Spec]:
        """With positions and lengths counted from the block's corner."""
        (*arrays, sides), place, lengths = self.operands, self.place, self._own_lengths()
        queries, keys = map(sequences.padded, (place.queries.size, place.keys.size), lengths)
        options = self.options._replace(
            scale=sides.scale,
            slopes=sides.slopes,
            bias=None if sides.bias is None else masks.columns(sides.bias[:, 0], place.keys),
            query_offset=place.block_offset,
            mask=masks.in_block(self.options.mask, place, queries.lengths, self._sizes.heads),
        )
        if program := self.spec.score_function:
            function = Traced(tuple(x.ravel() for x in sides.arrays), program)
            options = options._replace(
                score_function=functions.in_block(function, place.keys.start)
            )
        # The merge needs an exact residual.
        spec = replace(self.spec, returns_residual=True, has_partial_rows=True)
        is_ragged = any(x is not None for x in lengths)
        operands, spec = call.assemble(arrays, queries, keys, options, spec, is_ragged=is_ragged)
        if spec.dropout_rate:
            seeds = _with_corner(operands.sides.seeds, place)
            operands = operands._replace(sides=operands.sides._replace(seeds=seeds))
        return operands, spec


def _with_corner(seeds: jax.Array, place: Place) -> jax.Array:
    """See SeedColumn in dropout.h."""
    corner = (
        x.astype(jnp.uint32).reshape(-1, 1, 1, 1, 1) for x in (place.positions, place.keys.start)
    )
    return jnp.concatenate(jnp.broadcast_arrays(seeds, *corner), -1)
