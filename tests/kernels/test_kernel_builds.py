"""Every kernel family compiles with both NVRTC versions, without spills or serialised products."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from examples import score_functions
from jaxflash import masks
from jaxflash._backends.cuda.jit import build, nvrtc, source
from jaxflash._backends.cuda.sm90 import forward as hopper_forward

BATCH, LENGTH, HEADS = 4, 3072, 16

# The largest sizes of each class in the plan, which need the most registers, and some odd ones.
HEAD_SIZES = [
    *((dim, dim) for dim in (16, 64, 72, 96, 128, 136, 192, 256)),
    *((192, 128), (8, 128), (128, 8), (64, 256), (256, 32)),
]


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


IDS = np.zeros((BATCH, LENGTH), np.int32)
LAYOUT = np.ones((LENGTH // 128,) * 2, bool)

# Options given as shapes get gradients.
OPTIONS = {
    "bias": dict(bias=shaped(HEADS, LENGTH, LENGTH, dtype=jnp.bfloat16)),
    "float32_bias": dict(bias=shaped(LENGTH, LENGTH)),
    "key_bias": dict(bias=shaped(BATCH, 1, 1, LENGTH)),
    "query_bias": dict(bias=shaped(HEADS, LENGTH, 1)),
    "cap": dict(logits_soft_cap=30.0),
    "exact_cap": dict(logits_soft_cap=100.0),
    "slopes": dict(alibi_slopes=shaped(HEADS)),
    "dropout": dict(dropout_rate=0.1, dropout_rng=np.zeros(2, np.uint32)),
    "segments": dict(segment_ids=IDS),
    "array": dict(mask=np.ones(LENGTH, bool)),
    "blocks": dict(mask=masks.blocks(LAYOUT, 128)),
    "small_blocks": dict(mask=masks.blocks(np.ones((LENGTH // 64,) * 2, bool), 64)),
    "mixture": dict(
        mask=(masks.causal() | masks.prefix(5) | masks.chunks(100)) & masks.blocks(LAYOUT, 128),
        segment_ids=IDS,
    ),
    "reproducible": dict(reproducible=True),
    "scale": dict(scale=shaped()),
    "grouped": dict(key_heads=1),
    "one_key_tile": dict(key_length=112),
    "long": dict(key_length=8192),
    "small": dict(batch=1, length=2048),
    "split": dict(num_splits=2, key_length=16384),
    "few_queries": dict(length=64, key_length=16384),
    "window": dict(local_window_size=(500, 0)),
    "half": dict(dtype=jnp.float16),
    "float32": dict(dtype=jnp.float32),
    "highest": dict(dtype=jnp.float32, precision="highest"),
    "plain": {},
    "t5": dict(table=shaped(HEADS, 32)),
    "cap_function": dict(score_mod=score_functions.soft_cap(30.0)),
    "mask_function": dict(mask=score_functions.neighbourhood(48, 64, 7)),
    "negated": dict(
        mask=~(masks.segments(IDS) & masks.from_function(lambda b, h, i, j: i % 3 < j % 5))
    ),
    # Those from here on are not tried alone.
    "decoding": dict(tokens=(BATCH, 1)),
    "drafts": dict(tokens=(BATCH, 8)),
    "short": dict(length=49),
    "tiny": dict(length=16),
    "mixed": dict(tokens=(LENGTH,), cu_seqlens_q=np.arange(BATCH + 1, dtype=np.int32)),
    "in_place": dict(tokens=(200,)),  # too few for a 16-bit copy of the cache
    "sinks": dict(sinks=np.zeros((), np.float32)),
    "tree": dict(mask=np.ones((40, 40), bool)),
    "alibi": dict(alibi_slopes=np.ones(HEADS, np.float32)),
    "max_logit": dict(return_max_logit=True),
    "latent": dict(is_latent=True, key_heads=1),
    "fp8": dict(dtype=jnp.float8_e4m3fn),
    "low_precision": dict(low_precision=True),
    "fp8_cache": dict(cached=jnp.float8_e4m3fn),
    "int8_cache": dict(cached=jnp.int8, scales_tokens=True),
    "scaled_cache": dict(cached=jnp.float8_e4m3fn, scales_tokens=True),
}

# Each option alone where registers are scarcest, and the most that each size of tile must hold.
COMBINATIONS = [
    *((128, name) for name in [*OPTIONS][: [*OPTIONS].index("decoding")]),
    *((dim, "short") for dim in (32, 64)),
    (32, "short+grouped+cap+slopes+dropout"),
    (64, "tiny+float32"),
    (512, "tiny"),
    (512, "long+window+grouped"),
    (1024, "float32"),
    (328, "float32_bias+exact_cap+slopes+dropout+mixture"),
    (64, "mask_function"),
    *((64, name) for name in ("bias", "segments", "dropout", "one_key_tile", "few_queries")),
    *((dim, "small") for dim in (64, 192)),
    *((256, name) for name in ("cap", "exact_cap", "array", "one_key_tile")),
    *((dim, "reproducible+grouped+scale") for dim in (64, 192, 256)),
    *((dim, "long+window") for dim in (64, 96, 256)),
    (128, "long+split"),
    (256, "key_bias"),  # beside tiles that fill shared memory
    (256, "query_bias+exact_cap+array"),  # likewise, with the largest work items
    (96, "cap+slopes+dropout+segments"),
    (128, "cap+segments"),
    (128, "bias+dropout"),
    (256, "cap+segments+dropout"),
    *(
        (dim, "float32_bias+exact_cap+slopes+dropout+mixture+reproducible")
        for dim in (64, 128, 192, 256)
    ),
]
COMBINATIONS += [
    *((dim, "float32") for dim in (64, 128)),
    (64, "float32+float32_bias+cap+slopes+dropout+mixture"),
    (128, "float32+bias+cap+slopes+dropout+segments+reproducible"),
    (64, "float32+key_bias"),  # whose tiles fill shared memory
]

TANGENT_COMBINATIONS = [
    *((dim, "plain") for dim in (64, 128)),
    *((128, name) for name in ("segments+grouped", "cap", "dropout")),
    *((dim, "float32_bias+exact_cap+dropout+mixture") for dim in (64, 128)),
    (64, "segments"),
    (72, "bias+half"),
]

PORTABLE_ARCHITECTURES = "sm_80", "sm_86", "sm_89", "sm_100", "sm_120"
EVERY_OPTION = "float32_bias+exact_cap+slopes+dropout+mixture+scale+grouped"

# Each architecture takes its turn with these.
PORTABLE_COMBINATIONS = [
    *(((dim, dim), "reproducible+half") for dim in (64, 128, 256)),
    *(((dim, dim), EVERY_OPTION) for dim in (64, 128, 256)),
    *((dims, "plain") for dims in ((72, 72), (192, 128), (8, 256), (1024, 1024))),
    ((64, 64), "short"),
    ((64, 64), "bias+dropout"),
    ((64, 64), "segments"),
    *(((dim, dim), "long+window") for dim in (64, 128, 256)),
    ((128, 128), "key_bias+array"),
    ((128, 128), "query_bias+cap"),
    ((128, 128), "slopes"),
    *(((dim, dim), name) for dim in (64, 128, 256) for name in ("float32", "highest")),
    ((128, 128), f"highest+{EVERY_OPTION}"),
    ((128, 128), "t5+mask_function"),
]

# Head sizes, the page size or 0, and options.
SERVING = [
    ("sm_90", (128, 128), 16, "mixed"),
    ("sm_90", (128, 128), 1, "mixed+tree+cap+alibi"),
    ("sm_90", (256, 256), 64, "decoding+half+reproducible"),
    ("sm_90", (576, 512), 64, "decoding+half+latent"),
    ("sm_90", (576, 512), 16, "mixed+latent+fp8_cache+tree+cap+alibi"),
    ("sm_90", (128, 128), 16, "decoding+fp8_cache"),
    ("sm_90", (256, 256), 0, "fp8_cache"),
    ("sm_90", (128, 128), 0, "fp8"),
    *(("sm_90", (128, 128), size, "decoding+window") for size in (1, 16)),
    ("sm_90", (128, 128), 16, "fp8+window"),
    ("sm_80", (128, 128), 16, "mixed+window"),
    # These read the cache from global memory.
    *(("sm_86", (1024, 1024), 16, f"decoding+float32+{x}_cache") for x in ("fp8", "int8")),
    ("sm_90", (128, 128), 16, "mixed+fp8"),
    ("sm_90", (256, 256), 16, "fp8"),
    ("sm_90", (256, 256), 3, "mixed+fp8+tree+cap"),
    ("sm_80", (128, 128), 16, "decoding+fp8_cache"),
    ("sm_86", (576, 512), 1, "mixed+latent"),
    ("sm_89", (128, 128), 0, "fp8"),
    ("sm_100", (256, 256), 16, "mixed+tree+cap+alibi"),
    ("sm_120", (64, 64), 3, "mixed+float32"),
    ("sm_90", (576, 512), 3, "decoding+latent+fp8_cache"),
    ("sm_90", (128, 128), 16, "mixed+in_place+window+int8_cache"),  # whose tiles fill shared memory
    ("sm_90", (128, 128), 1, "decoding+scaled_cache"),
    ("sm_90", (576, 512), 64, "decoding+latent+int8_cache"),
    ("sm_80", (128, 128), 16, "mixed+int8_cache"),
    ("sm_90", (576, 512), 64, "drafts+latent"),
    ("sm_90", (576, 512), 16, "drafts+latent+int8_cache"),
    ("sm_86", (576, 512), 1, "decoding+latent+scaled_cache+cap"),
    ("sm_90", (128, 128), 16, "int8_cache"),
    ("sm_90", (16, 16), 16, "decoding"),
    ("sm_90", (128, 128), 16, "mixed+int8_cache"),
    *(("sm_90", (dim, dim), 0, "low_precision+window") for dim in (64, 128)),
    ("sm_90", (128, 128), 0, "low_precision"),
    ("sm_90", (192, 128), 0, "low_precision+segments"),
    *(("sm_90", (576, 512), 64, f"{x}+latent") for x in ("decoding", "drafts", "mixed")),
    *(("sm_90", (128, 128), 16, f"mixed+window{x}") for x in ("", "+int8_cache", "+half")),
]


def complaints(log, may_settle):
    """Settled sums lie in the stack frame by design."""
    spills = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert len(spills) == 3, f"ptxas no longer reports spills in this form:\n{log}"
    found = ["spills"] if any(map(int, spills[may_settle:])) else []
    return found + re.findall(r".*(?:Performance Loss|warning).*", log)


_compiled = {}  # many options leave some of a step's kernels as they are


@pytest.fixture
def lower(monkeypatch):
    """Lowers a function, and returns the compiler's complaints by kernel."""
    monkeypatch.delenv("JAXFLASH_PORTABLE", raising=False)

    def run(architecture, cuda_version, function, arguments, only=""):
        monkeypatch.setenv("JAXFLASH_ARCH", architecture)
        compiler = nvrtc.from_wheel(cuda_version)
        if compiler is None:
            pytest.skip(f"NVRTC {cuda_version} is not installed")
        found = {}

        def compile_and_note(kernel, offsets, architecture):
            if only not in kernel.name:
                return b""
            text = source.entry_point(kernel, offsets)
            key = compiler, architecture, text
            if key not in _compiled:
                _compiled[key] = compiler.compile(
                    text, source.headers(kernel), build.flags(architecture)
                )
            cubin, log = _compiled[key]
            may_settle = bool(kernel.config.get("kSettlesEvery"))
            found.setdefault(kernel.name, []).extend(complaints(log, may_settle))
            return cubin

        monkeypatch.setattr(build, "cubin", compile_and_note)
        jax.jit(function).trace(arguments).lower(lowering_platforms=("cuda",))
        return found

    return run


def with_complaints(found):
    return {name: problems for name, problems in found.items() if problems}


def options_named(names):
    return {key: x for name in names.split("+") for key, x in OPTIONS[name].items()}


@pytest.fixture
def build_training_step(lower):
    def run(architecture, cuda_version, dims, names, has_tangents=False):
        options = options_named(names)
        dtype, key_heads = options.pop("dtype", jnp.bfloat16), options.pop("key_heads", HEADS)
        length = options.pop("length", LENGTH)
        batch, key_length = options.pop("batch", BATCH), options.pop("key_length", length)
        moving = {name: x for name, x in options.items() if isinstance(x, jax.ShapeDtypeStruct)}
        moving["query"] = shaped(batch, length, HEADS, dims[0], dtype=dtype)
        for name, dim in zip(("key", "value"), dims, strict=True):
            moving[name] = shaped(batch, key_length, key_heads, dim, dtype=dtype)

        def attend(moving):
            given = options | moving
            if "table" in given:
                given["score_mod"] = score_functions.t5_bias(given.pop("table"))
            return jaxflash.dot_product_attention(**given)

        def step(moving):
            out, pull = jax.vjp(attend, moving)
            return pull(out)

        def tangents(moving):
            arrays = {name: moving[name] for name in ("query", "key", "value")}
            of_output = jax.jvp(lambda x: attend(moving | x), [arrays], [arrays])
            return of_output, jax.jvp(step, [moving], [moving])

        if has_tangents:
            found = lower(architecture, cuda_version, tangents, moving, "tangent")
            assert len(found.keys() - {"jaxflash_sm90_delta_tangent"}) == 3
        else:
            found = lower(architecture, cuda_version, step, moving)
            assert {"forward", "backward"} <= {name.rpartition("_")[2] for name in found}
        return with_complaints(found)

    return run


@pytest.fixture
def build_serving_step(lower):
    def run(architecture, cuda_version, dims, page_size, names):
        options = options_named(names)
        dtype, tokens = options.pop("dtype", jnp.bfloat16), options.pop("tokens", (BATCH, LENGTH))
        cached, key_heads = options.pop("cached", dtype), options.pop("key_heads", 4)
        rows = (1024, page_size) if page_size else (BATCH, LENGTH)
        arrays = [shaped(*tokens, HEADS, dims[0], dtype=dtype)]
        arrays += [shaped(*rows, key_heads, dim, dtype=cached) for dim in dims]
        if options.pop("scales_tokens", False):
            arrays[1:] = (jaxflash.Quantized(x, shaped(*rows, key_heads, 1)) for x in arrays[1:])
        arrays += [shaped(BATCH, 2048, dtype=np.int32), shaped(BATCH, dtype=np.int32)]
        if options.pop("is_latent", False):
            arrays[2], options["value_dim"] = None, dims[1]

        def step(arrays):
            if page_size:
                return jaxflash.paged_attention(*arrays, **options)
            return jaxflash.dot_product_attention(*arrays[:3], **options)

        found = lower(architecture, cuda_version, step, arrays)
        assert any("forward" in name for name in found)
        return with_complaints(found)

    return run


@pytest.mark.parametrize("cuda_version", nvrtc.WHEELS)
@pytest.mark.parametrize("dims", HEAD_SIZES, ids=str)
def test_each_head_size(build_training_step, dims, cuda_version):
    is_half = HEAD_SIZES.index(dims) % 2 == cuda_version % 2
    assert build_training_step("sm_90", cuda_version, dims, "half" if is_half else "plain") == {}


@pytest.mark.parametrize(("dim", "names"), COMBINATIONS)
def test_options(build_training_step, dim, names):
    cuda_version = 12 if COMBINATIONS.index((dim, names)) % 3 == 0 else 13
    assert build_training_step("sm_90", cuda_version, (dim, dim), names) == {}


@pytest.mark.parametrize(("dim", "names"), TANGENT_COMBINATIONS)
def test_tangents(build_training_step, dim, names):
    cuda_version = 12 if TANGENT_COMBINATIONS.index((dim, names)) % 3 == 1 else 13
    assert build_training_step("sm_90", cuda_version, (dim, dim), names, has_tangents=True) == {}


@pytest.mark.parametrize("architecture", PORTABLE_ARCHITECTURES)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_each_portable_architecture(build_training_step, architecture, dim):
    cuda_version = 12 if architecture == "sm_89" else 13
    assert build_training_step(architecture, cuda_version, (dim, dim), "plain") == {}


@pytest.mark.parametrize(("dims", "names"), PORTABLE_COMBINATIONS, ids=str)
def test_portable_options(build_training_step, dims, names):
    turn = PORTABLE_COMBINATIONS.index((dims, names))
    architecture = PORTABLE_ARCHITECTURES[turn % len(PORTABLE_ARCHITECTURES)]
    assert build_training_step(architecture, 12 if turn % 3 == 0 else 13, dims, names) == {}


@pytest.mark.parametrize("case", SERVING, ids=str)
def test_serving(build_serving_step, case):
    architecture, *call = case
    assert build_serving_step(architecture, 12 if SERVING.index(case) % 3 == 0 else 13, *call) == {}


# Where registers are scarcest beside a lagging maximum, and where they are too scarce for it.
@pytest.mark.parametrize(
    ("architecture", "cuda_version", "dim", "names"),
    [
        ("sm_90", 13, 128, "fp8"),
        ("sm_90", 13, 128, "plain"),
        ("sm_90", 13, 256, "cap"),
        ("sm_90", 12, 64, "mask_function"),
        ("sm_80", 13, 128, "plain"),
    ],
)
def test_the_largest_logit(build_serving_step, architecture, cuda_version, dim, names):
    assert build_serving_step(architecture, cuda_version, (dim, dim), 0, f"{names}+max_logit") == {}


@pytest.mark.parametrize(
    ("dims", "group", "block", "names", "cuda_version"),
    [
        ((576, 512), 128, 1, "latent", 13),
        ((576, 512), 64, 1, "latent+half+exact_cap+scale", 12),
        ((576, 512), 64, 1, "latent+sinks", 13),
        ((512, 512), 16, 1, "latent+sinks", 13),
        ((128, 128), 8, 1, "plain", 12),
        ((128, 128), 16, 64, "window", 13),
        ((128, 128), 16, 64, "segments+cap", 12),
    ],
)
def test_lists(lower, dims, group, block, names, cuda_version):
    options, length = options_named(names), 2**17
    dtype, is_latent = options.pop("dtype", jnp.bfloat16), options.pop("is_latent", False)
    shapes = (1, length, group, dims[0]), (1, length, 1, dims[0]), (1, length, 1, dims[1])
    moving = dict(
        zip(("query", "key", "value"), (shaped(*x, dtype=dtype) for x in shapes), strict=True)
    )
    moving["scale"] = options.pop("scale", None)
    options.pop("key_heads", None)
    if is_latent:
        moving["value"], options["value_dim"] = None, dims[1]
    if "segment_ids" in options:
        options["segment_ids"] = np.zeros(length, np.int32)
    if "sinks" in options:
        options["sinks"] = np.full(group, options["sinks"])

    def step(arguments):
        attend = partial(jaxflash.sparse_attention, indices=arguments[1], block_size=block)
        out, pull = jax.vjp(lambda x: attend(**x, **options), arguments[0])
        return pull(out)

    lists = shaped(1, length, 1, 512 // block, dtype=np.int32)
    found = lower("sm_90", cuda_version, step, (moving, lists))
    assert f"jaxflash_sm90_listed{'_block' * (block > 1)}_backward" in found
    assert with_complaints(found) == {}


def test_dropout_in_a_rings_blocks(lower):
    """Where registers are scarcest."""

    def attend(x):
        return jaxflash.ring_attention(x, x, x, axis_name="ring", **OPTIONS["dropout"])

    shards = shaped(2, BATCH, LENGTH, HEADS, 256, dtype=jnp.bfloat16)
    found = lower("sm_90", 13, jax.vmap(attend, axis_name="ring"), shards, "forward")
    assert found == {"jaxflash_sm90_forward": []}


def test_a_tile_too_large_for_the_registers_is_caught(build_training_step, monkeypatch):
    monkeypatch.setattr(hopper_forward, "_tiles", lambda request: (192, 128))
    problems = build_training_step("sm_90", 13, (128, 128), "plain")["jaxflash_sm90_forward"]
    assert "spills" in problems
    assert any("serialized" in line for line in problems)
