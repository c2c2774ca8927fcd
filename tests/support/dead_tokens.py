"""NaN in the tokens that must have no effect."""

import dataclasses

import numpy as np


def spoiled(problem, by=None):
    """Those that take part in no score, of this problem or of the one given as `by`."""
    visible = (by or problem).visible()
    sees, is_seen = visible.any((1, 3)), visible.any((1, 2))
    assert not (sees.all() and is_seen.all())
    arrays = dict(query=sees, d_output=sees, key=is_seen, value=is_seen)
    return dataclasses.replace(
        problem,
        **{
            name: np.where(is_live[..., None, None], x, np.nan).astype(x.dtype)
            for name, is_live in arrays.items()
            for x in [getattr(problem, name)]
        },
    )
