"""A back end or a kernel is given only the calls whose needs it declares."""

import collections
import dataclasses
import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import training_calls
from checkout import KERNELS, ROOT

import jaxflash
from jaxflash._api import options
from jaxflash._backends import registry
from jaxflash._backends.cuda import backend as cuda
from jaxflash._backends.cuda import device
from jaxflash._backends.cuda import registry as kernels
from jaxflash._backends.cuda.jit import build
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.protocol import Implementation
from jaxflash._masks.nodes import PatternNode
from jaxflash._spec.operands import Sides
from jaxflash._spec.passes import BACKWARD, BACKWARD_TANGENT, FORWARD, TANGENT
from jaxflash._spec.spec import Spec

pytestmark = pytest.mark.usefixtures("hopper", "fresh_traces")

BACKENDS = {x.name: x for listed in registry.BY_PLATFORM.values() for x in listed}
ONES = np.ones((1, 200, 2, 64), jnp.bfloat16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpecWithRotation(Spec):
    rotary_base: float = 0.0


SidesWithAngles = collections.namedtuple(
    "SidesWithAngles", [*Sides._fields, "angles"], defaults=[*Sides._field_defaults.values(), None]
)


def with_option(call):
    return replace(call, spec=SpecWithRotation(**vars(call.spec), rotary_base=1e4))


def with_operand(call):
    sides = SidesWithAngles(*call.operands.sides, angles=call.operands.sides.scale)
    return replace(call, operands=call.operands._replace(sides=sides))


def with_mask(call):
    return replace(call, spec=replace(call.spec, pattern=(PatternNode("Spiral"),)))


INVENTIONS = {"rotary_base": with_option, "angles": with_operand, "mask:Spiral": with_mask}


@pytest.fixture(scope="module")
def calls():
    forward, backward = training_calls(jaxflash.dot_product_attention, lengths=(200, 100))
    return replace(forward, spec=replace(forward.spec, keeps_remainder=False)), backward


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that lowering for CUDA would compile."""
    found = []
    monkeypatch.setattr(build, "cubin", lambda kernel, *_: found.append(kernel.function) or b"")
    return found


def lower(platform, function):
    return jax.jit(function).trace(ONES).lower(lowering_platforms=(platform,))


def attend(x, **given):
    return jaxflash.dot_product_attention(x, x, x, **given)


def train(x):
    return jax.grad(lambda x: attend(x).sum())(x)


@pytest.mark.parametrize("need", INVENTIONS)
@pytest.mark.parametrize("name", BACKENDS)
def test_no_pass_of_a_back_end_runs_what_it_does_not_declare(calls, name, need):
    backend = BACKENDS[name]
    for pass_ in backend.passes:
        call = calls[BACKWARD in (pass_, pass_.tangent_of)]
        assert backend.takes(pass_, call)
        with pytest.raises(NotImplementedError, match=f"needs {need}, which {name} lack"):
            backend.run(pass_, INVENTIONS[need](call))


@pytest.mark.parametrize("need", INVENTIONS)
@pytest.mark.parametrize("pass_name", kernels.KERNELS)
def test_no_kernel_is_chosen_for_what_it_does_not_declare(calls, pass_name, need):
    request = Request.of(
        calls[pass_name not in ("forward", "tangent", "forward_with_tangent")], 1, device.card()
    )
    request = replace(
        request, call=replace(request.call, spec=replace(request.spec, keeps_remainder=False))
    )
    assert kernels.find(pass_name, request)
    with pytest.raises(NotImplementedError, match=f"{pass_name} pass takes all of .*{need}"):
        kernels.choose(pass_name, replace(request, call=INVENTIONS[need](request.call)))


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("platform", registry.BY_PLATFORM)
def test_an_option_that_only_the_front_end_knows_is_an_error(
    monkeypatch, launched, platform, implementation
):
    call = partial(attend, implementation=implementation)
    monkeypatch.setattr(options, "Spec", SpecWithRotation)
    lower(platform, call)  # its default is no need
    monkeypatch.setattr(options, "Spec", partial(SpecWithRotation, rotary_base=1e4))
    with pytest.raises(NotImplementedError, match="needs rotary_base"):
        lower(platform, lambda x: call(x))


def test_each_pass_goes_to_the_kernel_that_declares_the_option(monkeypatch, launched):
    """Here that is Hopper's forward, and the portable backward."""
    monkeypatch.setattr(options, "Spec", partial(SpecWithRotation, rotary_base=1e4))
    for pass_, name in (FORWARD, "sm90/forward"), (BACKWARD, "sm80/backward"):
        listed = [*kernels.KERNELS[pass_.name]]
        number = [x.name for x in listed].index(name)
        listed[number] = replace(listed[number], supports=listed[number].supports | {"rotary_base"})
        monkeypatch.setitem(kernels.KERNELS, pass_.name, tuple(listed))
        own = cuda.BACKEND.passes[pass_]._replace(supports=kernels.supports(pass_.name))
        monkeypatch.setitem(cuda.BACKEND.passes, pass_, own)
    lower("cuda", train)
    assert [x for x in launched if x.endswith("ward")] == ["sm90::forward", "sm80::backward"]


@pytest.mark.parametrize("pass_", [TANGENT, BACKWARD_TANGENT], ids=lambda x: x.name)
def test_a_back_end_that_declares_a_tangent_is_given_it(monkeypatch, on_cpu, pass_):
    def sevens(call, devices):
        types = pass_.result_types(jax.tree.map(jax.typeof, call))
        return jax.tree.map(lambda x: jnp.full(x.shape, 7, x.dtype), types)

    def query_gradient(x):
        return jax.grad(lambda q: jaxflash.dot_product_attention(q, x, x).sum())(x)

    cpu, _ = registry.BY_PLATFORM["cpu"]
    own = Implementation(cpu.passes[pass_.tangent_of].supports, sevens)
    monkeypatch.setitem(cpu.passes, pass_, own)
    function = partial(attend, forward_mode=True) if pass_ is TANGENT else query_gradient
    assert (jax.jit(lambda x: jax.jvp(function, (x,), (x,))[1])(ONES) == 7).all()


def test_the_backwards_tangent_batches_and_transposes_in_each_back_end(monkeypatch, on_cpu):
    rng = np.random.default_rng(0)
    query, bias = (rng.standard_normal(x, np.float32) for x in ((3, 1, 6, 2, 8), (6, 6)))

    def gradients(x, bias):
        return jax.grad(lambda *y: jnp.sin(attend(y[0], bias=y[1])).sum(), (0, 1))(x, bias)

    def second(*point):
        return jax.jvp(gradients, point, point)[1], jax.vjp(gradients, *point)[1](point)

    def run():
        jax.clear_caches()
        lowered = jax.jit(jax.vmap(second, (0, None))).lower(query, bias)
        return "dot_general" in lowered.as_text(), lowered.compile()(query, bias)

    was_plain, expected = run()
    cpu, _ = registry.BY_PLATFORM["cpu"]
    monkeypatch.delitem(cpu.passes, BACKWARD_TANGENT)
    is_plain, found = run()
    assert is_plain and not was_plain
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), found, expected)


def test_python_sends_each_number_that_the_kernels_have():
    """The CPU would take a missing one for an option that is off."""
    header = (KERNELS / "semantics/numbers.h").read_text("utf-8")
    members = re.findall(r"^  (?:Real|u32) (\w+) =", header, re.MULTILINE)
    assert members == re.findall(r'visit\("(\w+)", \1\)', header) == [*Spec().numbers]


def test_some_header_reads_each_member_of_a_config():
    """Otherwise an option could be declared, and compiled in, and do nothing."""
    python, cuda = (
        "".join(path.read_text("utf-8") for path in folder.rglob(pattern))
        for folder, pattern in ((ROOT / "jaxflash/_backends/cuda", "*.py"), (KERNELS, "*.*"))
    )
    members = {*re.findall(r"^    (k?[A-Z]\w+): (?:bool|int|str)\b", python, re.MULTILINE)}
    assert {"kHasCap", "Element"} < members
    assert members - {*re.findall(r"Config::(\w+)", cuda)} == set()
