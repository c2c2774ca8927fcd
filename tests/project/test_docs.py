"""The manual's code runs, its links hold, and what it quotes is the package's."""

import ast
import doctest
import inspect
import logging
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkout import ROOT
from compiling import quick_jit

import jaxflash

DOCS = ROOT / "docs"
PAGES = [
    *(f"../{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")),
    *sorted(path.name for path in DOCS.glob("*.md")),
]
API = dict(re.findall(r"^- \[`(.*?)`\]\((.*?)\)", (DOCS / "api.md").read_text("utf-8"), re.M))
# Their blocks assert their own results. Each other page with code has a test of its own.
ASSERTING = [
    "attention.md",
    "deploying.md",
    "indexer.md",
    "memory.md",
    "migrating.md",
    "ring.md",
    "sharding.md",
    "sparse.md",
    "training.md",
    "tutorial.md",
]


def read(page):
    return (DOCS / page).read_text("utf-8")


def code_of(page):
    return re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)


def run_code_of(page):
    """Runs the page's blocks in order, and returns the names that they define."""
    names = {"__name__": __name__}
    for number, block in enumerate(code_of(page), 1):
        exec(compile(block, f"{page}, block {number}", "exec"), names)
    return names


@pytest.fixture(autouse=True)
def leaves_no_trace(monkeypatch, on_cpu):
    """Clearing JAX's caches would slow every later test."""
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr(logging, "basicConfig", lambda: None)
    yield
    jaxflash.uninstall()
    logging.getLogger("jaxflash.install").setLevel(logging.NOTSET)


@pytest.fixture(scope="module")
def drawing():
    return runpy.run_path(str(DOCS / "draw_masks.py"))


@pytest.mark.parametrize("page", ASSERTING)
def test_a_page_runs_and_its_assertions_hold(page):
    assert "assert" in code_of(page)[-1]
    run_code_of(page)


@pytest.mark.parametrize("page", ["../README.md", "index.md"])
def test_the_first_example_switches_jax_nn_over(caplog, page):
    caplog.set_level(logging.INFO, "jaxflash.install")
    names = run_code_of(page)
    assert "Took a call to jax.nn.dot_product_attention" in caplog.text
    assert (names["out"][:, 0] == names["v"][:, 0]).all()  # the first query sees one key


def test_the_page_on_switching_runs_and_logs_what_it_says(caplog):
    names = run_code_of("switching.md")
    assert isinstance(names["converted"], jaxflash.equinox.MultiheadAttention)
    assert "Took a call to keras" in caplog.text


def test_the_page_on_masks_runs_and_builds_the_masks_pictured(drawing):
    names, pictured = run_code_of("masks.md"), drawing["dense_masks"]()
    built = {
        "segments": jaxflash.masks.segments(names["ids"]).to_dense(12),
        "blocks": jaxflash.masks.blocks(names["layout"], 3).to_dense(12),
        "array": names["every_third"],
        "combination": names["mask"].to_dense(12),
    }
    for name, dense in built.items():
        assert (dense == pictured[name]).all(), name


def test_the_pictures_are_up_to_date(drawing):
    shown = re.findall(r"\(masks/(.*?)\)", read("masks.md"))
    on_disk = {name: read(f"masks/{name}") for name in shown}
    assert on_disk == drawing["pictures"](), "run `python docs/draw_masks.py`"


def test_the_page_on_functions_runs_and_only_past_distances_have_gradients():
    d_table = jax.device_get(run_code_of("functions.md")["d_table"])
    assert d_table[:, :9].all()
    assert not d_table[:, 9:].any()


def test_the_serving_loop_writes_what_a_model_without_a_cache_would():
    names = run_code_of("serving.md")
    texts = np.array(sorted(names["finished"]))

    def predict(x, to_qkv, unembed):
        for projections in to_qkv:
            q, k, v = jnp.einsum("btc,ncd->nbtd", x, projections).reshape(3, *texts.shape, 2, 16)
            x += plain(q, k, v, np.tri(10, dtype=bool)).reshape(x.shape)
        return (x @ unembed.T).argmax(-1)

    predicted = quick_jit(predict)(names["embed"][texts], names["to_qkv"], names["unembed"])
    for text, row, prompt_length in zip(texts, np.asarray(predicted), (6, 2, 3), strict=True):
        assert text[prompt_length:].tolist() == row[prompt_length - 1 : -1].tolist()
    assert names["next_tokens"]._cache_size() == 1


def plain_weights(q, k, visible=True, change=lambda x: x, scale=None, sinks=None):
    k = jnp.repeat(k, q.shape[-2] // k.shape[-2], axis=-2)
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = jnp.where(visible, change(scores), -jnp.inf)
    if sinks is None:
        return jax.nn.softmax(scores)
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([scores, column], -1))[..., :-1]


def plain(q, k, v, *arguments, **options):
    v = jnp.repeat(v, q.shape[-2] // v.shape[-2], axis=-2)
    return jnp.einsum("...hqk,...khd->...qhd", plain_weights(q, k, *arguments, **options), v)


def recipe_cases():
    """For each recipe, its arguments and the same attention in plain `jax.numpy`."""
    rng, length = np.random.default_rng(0), 140  # past gpt-oss's window and T5's last bucket

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    qkv = q, k, v = normal(2, length, 4, 8), *normal(2, 2, length, 2, 8)
    i, j = np.ogrid[:length, :length]
    ids = np.searchsorted([50, 90], [range(length), range(30, 30 + length)])
    same = ids[:, None, :, None] == ids[:, None, None]
    is_token = (np.arange(length) < [[100], [length]]).astype(np.int32)
    unpadded = is_token[:, None, None] == 1
    positions, sinks, table = np.arange(length) - 20 * ids, 3 + normal(4), normal(4, 32)
    bias, gate, frames = normal(4, length, length), normal(*q.shape), normal(3, 2, 3, 5, 2, 8)

    def rotated(x):
        turns = np.exp(1j * positions[..., None, None] / 500_000 ** (np.arange(0, 8, 2) / 8))
        pairs = (x[..., :4] + 1j * x[..., 4:]) * turns
        return np.float32(np.concatenate([pairs.real, pairs.imag], -1))

    def capped(cap):
        return lambda scores: cap * jnp.tanh(scores / cap)

    # Buckets 8 to 15 divide the distances from 8 to 128 evenly on a log scale.
    far = 7 + np.searchsorted(64 * 2 ** np.arange(8), (j - i) ** 2, "right")
    t5_bias = table[:, np.where(abs(j - i) < 8, abs(j - i), far) + 16 * (j > i)]
    local = (j <= i) & (j > i - 30)
    return {
        "llama": (
            (*qkv, positions, ids),
            lambda: plain(rotated(q), rotated(k), v, same & (j <= i)),
        ),
        "gemma": (
            (4 * q, k, v, (j <= i) & same[:, 0], 30),
            lambda: plain(4 * q, k, v, local & same, capped(50), scale=1),
        ),
        "gpt_oss": (
            (*qkv, sinks, 0),
            lambda: plain(*qkv, (j <= i) & (j > i - 128), sinks=sinks),
        ),
        "t5_encoder": (
            (*qkv, table, is_token),
            lambda: plain(*qkv, unpadded, lambda x: x + t5_bias, scale=1),
        ),
        "vit": (qkv, lambda: (plain(*qkv), plain_weights(q, k)[:, :, 0, 1:])),
        "cross_attention": (
            (*(x.swapaxes(1, 2) for x in (q[:, :9], k, v)), is_token),
            lambda: plain(q[:, :9], k, v, unpadded).swapaxes(1, 2),
        ),
        "within_frames": (frames, lambda: plain(*frames)),
        "causal_by_frame": ((*qkv, 20), lambda: plain(*qkv, j // 20 <= i // 20)),
        "triangle_attention": (
            (*qkv, bias, is_token, gate),
            lambda: plain(*qkv, unpadded, lambda x: x + bias) / (1 + jnp.exp(-gate)),
        ),
        "maxtext": (
            (*qkv, ids, 30, 64, 5.0, sinks),
            lambda: plain(*qkv, local & same & (i // 64 == j // 64), capped(5), 1, sinks),
        ),
    }


def test_each_recipe_gives_what_plain_jax_numpy_gives():
    recipes, cases = run_code_of("recipes.md"), recipe_cases()
    assert {*re.findall(r"^def (\w+)", read("recipes.md"), re.M)} == {*cases, "rope"}

    def on_device(x):
        return jnp.asarray(x) if isinstance(x, np.ndarray) else x

    def both():
        return {x: (recipes[x](*map(on_device, given)), f()) for x, (given, f) in cases.items()}

    for name, pair in quick_jit(both)().items():
        for ours, expected in zip(*map(jax.tree.leaves, pair), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-4, err_msg=name)


def test_the_reference_lists_every_public_name_and_links_to_its_source():
    modules = jaxflash, jaxflash.masks, jaxflash.flax, jaxflash.equinox, jaxflash.haiku
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert {*API} == public - {"jaxflash.masks"}
    for name, link in API.items():
        assert re.search(rf"^(def|class) {name.rpartition('.')[2]}\b", read(link), re.M), name


@pytest.mark.parametrize("name", API)
def test_a_docstring_exists_and_its_example_holds(name):
    text = inspect.getdoc(pkgutil.resolve_name(name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert not failed
    assert attempted or "attention" not in name.split(".")[1], "it needs an example"


def test_the_table_of_options_is_what_the_back_ends_declare(monkeypatch):
    monkeypatch.undo()  # the script has to clear the caches
    script = runpy.run_path(str(DOCS / "option_table.py"))
    assert script["page"]() == read("options.md"), "run docs/option_table.py"
    functions = [getattr(jaxflash, x) for x in jaxflash.__all__ if "attention" in x]
    parameters = (x for f in functions for x in inspect.signature(f).parameters.values())
    keywords = {x.name for x in parameters if x.default is not x.empty}
    in_rows = {name for row in script["ROWS"].values() for name in row}
    assert keywords - in_rows == {
        "implementation",
        "forward_mode",
        "cu_seqlens_q",
        "sum_over",
        "num_kv_heads",
    }


def test_troubleshooting_quotes_real_messages():
    def attend(x):
        return jaxflash.dot_product_attention(x, x, x).sum()

    def tangent(x):
        return jax.jvp(jax.jit(attend), [x], [x])[1]

    def export(x):
        return jax.export.export(jax.jit(attend))(jax.ShapeDtypeStruct(x.shape, x.dtype))

    def export_any_shape(x):
        return export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 1, 8"), x.dtype))

    said = [(ROOT / "csrc/cuda/driver.cc").read_text("utf-8")]
    for function in (tangent, jax.grad(tangent), export, export_any_shape):  # JAX's own messages
        with pytest.raises(Exception) as raised:
            quick_jit(function)(np.ones((2, 1, 8), np.float32))
        said.append(raised.exconly())
    for path in (ROOT / "jaxflash").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        said += [str(x.value) for x in nodes if isinstance(x, ast.Constant)]
    quoted = re.findall(r"^### `(.*)`", read("troubleshooting.md"), re.M)
    assert quoted and [x for x in quoted if not any(x in text for text in said)] == []


def test_the_readmes_figures_are_those_of_the_performance_page():
    rows = (
        re.search(rf"^\| `{x}` (.*)", read("performance.md"), re.M)[1]
        for x in ("dense", "models", "edges")
    )
    training_means = [row.split("|")[4].strip(" *") for row in rows]
    assert re.findall(r"([\d.]+)\N{MULTIPLICATION SIGN}", read("../README.md")) == training_means


@pytest.mark.parametrize("page", PAGES)
def test_no_code_escapes_these_tests(page):
    openings = re.findall(r"^.*(?:```|~~~).*$", read(page), re.MULTILINE)[::2]
    assert {*openings} <= {"```python", "```sh", "```text"}
    if "```python" in openings and page not in (*ASSERTING, "../README.md", "index.md"):
        assert f'run_code_of("{page}")' in Path(__file__).read_text("utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere_in_the_repository(page):
    prose = re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose):
        name, _, anchor = link.partition("#")
        target = (DOCS / page).parent / name if name else DOCS / page
        assert target.is_file(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", x.lower().replace(" ", "-")) for x in headings]


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    folders = "jaxflash", "csrc", "tests", "docs", "examples", "benchmarks"
    paths = [x.as_posix() for folder in folders for x in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`(?:python )?([\w/]+\.(?:py|cuh|h|cc|md))`", read(page))
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in paths)] == []
