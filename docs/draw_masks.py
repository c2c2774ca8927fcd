"""Draws the pictures of masks.md from `to_dense`. Run `python docs/draw_masks.py`."""

from pathlib import Path

import numpy as np

from jaxflash import masks

FOLDER = Path(__file__).parent / "masks"
LENGTH = 12
CELL = 12  # pixels, of which one is a gap
VISIBLE, HIDDEN = "#0072B2", "#DDDDDD"


def dense_masks() -> dict[str, np.ndarray]:
    index = np.arange(LENGTH)
    ids = np.array([0, 0, 0, 0, 0, 1, 1, 2, 2, 2, -1, -1])
    layout = np.array([[1, 0, 0, 1], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 1]], bool)
    square = {
        "causal": masks.causal(),
        "lengths": masks.prefix(7) & (index < 9)[:, None],
        "window": masks.window(3, 1),
        "chunks": masks.chunks(4),
        "prefix": masks.causal() | masks.prefix(5),
        "segments": masks.segments(ids),
        "blocks": masks.blocks(layout, 3),
        "combination": masks.causal() & (masks.window(2, 0) | masks.prefix(2)),
        "array": masks.window(None, None) & ((index[:, None] - index) % 3 == 0),
    }
    dense = {name: mask.to_dense(LENGTH) for name, mask in square.items()}
    for offset in (0, 3, "end"):
        dense[f"offset-{offset}"] = masks.causal().to_dense(5, LENGTH, query_offset=offset)
    return {name: np.asarray(x[0, 0]) for name, x in dense.items()}


def svg(visible: np.ndarray) -> str:
    def cells(where: np.ndarray, colour: str) -> str:
        side = CELL - 1
        squares = (f"M{x},{y}h{side}v{side}h-{side}z" for y, x in np.argwhere(where) * CELL)
        return f'<path fill="{colour}" d="{"".join(squares)}"/>\n'

    height, width = (size * CELL - 1 for size in visible.shape)
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">\n'
    return f"{opening}{cells(visible, VISIBLE)}{cells(~visible, HIDDEN)}</svg>\n"


def pictures() -> dict[str, str]:
    return {f"{name}.svg": svg(visible) for name, visible in dense_masks().items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, picture in pictures().items():
        (FOLDER / name).write_text(picture, encoding="utf-8", newline="\n")
