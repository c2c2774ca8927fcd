"""The training example, at a tiny size."""

import io
import re
import sys

import numpy as np
import pytest

from examples import train_gpt

TINY = ["--batch=4", "--length=48", "--layers=1", "--heads=2", "--head-size=16"]
TEXT = "Größe, naïve café: the quick brown fox.\n" * 20


def test_both_attentions_learn_alike(backend, capsys):
    arguments = [*TINY, "--steps=60", "--learning-rate=3e-3"]
    ours = train_gpt.main([*arguments, "--sample=20"])
    printed = capsys.readouterr().out
    theirs = train_gpt.main([*arguments, "--sample=0", "--attention=jax"])

    assert ours[-1] < 0.75 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=0.02 if backend == "gpu" else 1e-3)
    assert f"jaxflash's {'CUDA' if backend == 'gpu' else 'C++'} kernels" in printed
    assert re.search(r"step 40/60  loss [\d.]+  smoothed [\d.]+  [\d,]+ tokens/s", printed)
    assert "Sample:" in printed
    assert printed.endswith(f"Smoothed loss: {ours[-1]:.4f}\n")
    assert "jax.nn.dot_product_attention" in capsys.readouterr().out


def test_one_step_on_the_shortest_file(on_cpu, tmp_path):
    path = tmp_path / "short.txt"
    path.write_bytes(TEXT.encode("latin-1")[:49])
    (loss,) = train_gpt.main([str(path), *TINY, "--steps=1", "--sample=5"])
    assert loss == pytest.approx(np.log(256), rel=0.05)


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", f"utf-{bits}") for bits in ("8", "16-le", "16-be", "32-le"))],
)
def test_unicode_files_give_the_same_tokens(tmp_path, mark, encoding):
    path = tmp_path / "text.txt"
    path.write_bytes((mark + TEXT).encode(encoding))
    assert train_gpt.read_tokens(path, 48).tobytes() == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*text.txt: No such file"),
        (b"", "text.txt is empty"),
        (b"x" * 48, "text.txt has only 48 bytes, but --length 48 needs 49"),
    ],
    ids=["missing", "empty", "short"],
)
def test_unusable_files_are_explained(on_cpu, tmp_path, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        train_gpt.main([str(path), *TINY])


@pytest.mark.parametrize("flag", ["--steps=0", "--head-size=15", "--seed=-1", "--learning-rate=0"])
def test_unusable_options_are_explained(on_cpu, capsys, flag):
    with pytest.raises(SystemExit):
        train_gpt.main([flag])
    name, value = flag.split("=")
    assert re.search(f"error: .*{name}.* must .*{value}", capsys.readouterr().err)


def test_samples_suit_any_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert train_gpt.printable(b"a\x1b[2J\xff\r\n\t" + "é".encode()) == "a?[2J?\n\t?"
