"""examples/meanflow.py, whose loss holds a `jax.jvp` of a direct call."""

import re

import numpy as np
import pytest
from PIL import Image

from examples import meanflow

TINY = ["--steps=12", "--batch=8", "--side=8", "--layers=1", "--heads=1", "--head-size=16"]


def test_it_trains_as_with_jax_nn_and_saves_its_samples(on_cpu, tmp_path):
    ours, theirs = (
        meanflow.main([str(tmp_path / f"{x}.png"), *TINY, f"--attention={x}"])
        for x in meanflow.ATTENTIONS
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    picture = np.asarray(Image.open(tmp_path / "jaxflash.png"))[::3, ::3]
    np.testing.assert_allclose(picture[1:9, 11:19] / 127.5 - 1, ours[1], atol=0.01)


def test_true_pictures_are_at_no_distance():
    pictures = meanflow.all_pictures(12)
    assert len(np.unique(pictures, axis=0)) == len(pictures) == 2 * 7**2
    assert meanflow.distance_to_nearest(pictures[:5], pictures) == 0
    assert meanflow.distance_to_nearest(-pictures[:1], pictures[:1]) == 1


@pytest.mark.parametrize("argument", ["--side=7", "--learning-rate=0", "no/such/folder.png"])
def test_bad_options_are_refused(argument, capsys):
    with pytest.raises(SystemExit):
        meanflow.main([argument])
    name, _, value = argument.partition("=")
    assert re.search(f"error: {name} must .*{value}", capsys.readouterr().err)
