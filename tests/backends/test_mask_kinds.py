"""A kind of mask is one class, and no route takes it for another."""

import functools
import operator
import pickle
import pickletools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate
from compiling import quick_jit
from reference import random_problem

import jaxflash
from jaxflash import _masks, masks
from jaxflash._backends.registry import PLAIN_JAX
from jaxflash._backends.tiled import pattern
from jaxflash._masks.kind import KINDS, Kind, static
from jaxflash._masks.operands import one_row

pytestmark = pytest.mark.usefixtures("on_cpu")

QUERIES, KEYS = 11, 14
OFFSETS, PHASES = np.int32([3, -2]), np.int32([0, 1])
X = np.ones((2, QUERIES, 1, 64), jnp.bfloat16)


@pytest.fixture(autouse=True)
def forget_new_kinds():
    known = set(KINDS)
    yield
    for name in set(KINDS) - known:
        del KINDS[name]


@pytest.fixture
def declare_kinds(monkeypatch):
    """Does for classes made in a test what importing the back end does for the package's own."""

    def declare():
        for pass_, x in PLAIN_JAX.passes.items():
            own = x._replace(supports=x.supports | pattern.supports())
            monkeypatch.setitem(PLAIN_JAX.passes, pass_, own)

    return declare


@pytest.fixture
def stripes(declare_kinds):
    class Stripes(Kind, masks.Mask, node="Stripes"):
        """A query at position p sees key k if (p - k) % period is its example's phase."""

        phases: jax.Array
        period: int = static()

        def _encode(self, frame):
            return self._node(self.period), [one_row(frame.offset - self.phases)]

        @staticmethod
        def _visible(sizes, at, operands):
            return (at.queries[:, None] + operands[0] - at.keys) % sizes[0] == 0

    declare_kinds()
    return Stripes(PHASES, 3)


def expected():
    """Of `stripes | prefix(2)`."""
    positions = OFFSETS[:, None, None, None] + np.arange(QUERIES)[:, None]
    keys = np.arange(KEYS)
    return ((positions - keys) % 3 == PHASES[:, None, None, None]) | (keys < 2)


def attend(mask, **options):
    return jax.jit(lambda x: jaxflash.dot_product_attention(x, x, x, mask=mask, **options)).trace(X)


def test_a_new_kind_is_written_out(stripes):
    dense = (stripes | masks.prefix(2)).to_dense(QUERIES, KEYS, query_offset=OFFSETS)
    np.testing.assert_array_equal(dense, expected(), strict=True)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_plain_jax_attends_under_a_new_kind(stripes, implementation):
    problem = random_problem(2, QUERIES, 3, 8, key_length=KEYS)
    options = dict(query_offset=OFFSETS, implementation=implementation)
    output = quick_jit(functools.partial(jaxflash.dot_product_attention, **options))(
        problem.query, problem.key, problem.value, mask=stripes | masks.prefix(2)
    )
    assert_accurate(replace(problem, mask=expected()), {"output": np.asarray(output)})


def test_the_gpu_kernels_refuse_a_new_kind_by_name(stripes, hopper):
    with pytest.raises(NotImplementedError, match="needs mask:Stripes, which the GPU kernels lack"):
        attend(stripes).lower(lowering_platforms=("cuda",))


def test_a_new_kind_is_taken_to_need_the_exact_offset(stripes):
    with pytest.raises(ValueError, match=r"`query_offset` holds 1073741824.*`mask` needs"):
        attend(stripes, query_offset=2**30)


def test_a_new_kind_is_not_taken_to_go_by_position(stripes):
    offsets = np.int32([0, 5, QUERIES])
    with pytest.raises(TypeError, match=r"`mask` holds .*Stripes.*packed tokens"):
        jaxflash.varlen_attention(X[0], X[0], X[0], offsets, offsets, mask=stripes)
    with pytest.raises(TypeError, match=r"`mask` holds .*Stripes.*with pages"):
        jaxflash.paged_attention(X, X, X, [[0], [1]], QUERIES, mask=stripes)
    with pytest.raises(NotImplementedError, match="Stripes does not define `_at_step`"):
        jaxflash.flax.attention_fn(X[:, :1], X, X, mask=stripes & (np.arange(QUERIES) < 5))


def test_a_kind_that_lacks_a_required_method_is_refused(declare_kinds):
    class Unencoded(Kind, masks.Mask, node="Unencoded"):
        pass

    class Unseen(Kind, masks.Mask, node="Unseen"):
        def _encode(self, frame):
            return self._node(), [one_row(frame.offset)]

    declare_kinds()
    with pytest.raises(NotImplementedError, match="Unencoded does not define `_encode`"):
        attend(Unencoded())
    with pytest.raises(NotImplementedError, match="Unseen does not define `_visible`"):
        Unseen().to_dense(4)
    for implementation in (None, "xla"):
        with pytest.raises(NotImplementedError, match="mask:Unseen, which the loops in plain JAX"):
            attend(Unseen(), implementation=implementation).lower(lowering_platforms=("cpu",))


def test_two_kinds_cannot_share_a_node():
    with pytest.raises(ValueError, match="`node` is 'Bits', which names another kind"):

        class Other(Kind, masks.Mask, node="Bits"):
            pass


def test_pickles_name_the_package_and_none_of_its_files():
    classes = [x for x in KINDS.values() if issubclass(x, masks.Mask)]
    for each in (*classes, _masks.Both, _masks.Either):
        texts = [x for _, x, _ in pickletools.genops(pickle.dumps(each)) if isinstance(x, str)]
        assert texts == ["jaxflash._masks", each.__name__]


def test_to_dense_takes_more_parts_than_a_call():
    mask = functools.reduce(operator.or_, (masks.window(n, -n) for n in range(20)))
    np.testing.assert_array_equal(mask.to_dense(20)[0, 0], np.tri(20, dtype=bool))


@pytest.mark.parametrize("lengths", [(0, 3), (3, 0)], ids=str)
def test_to_dense_of_no_tokens(lengths):
    ids, array = tuple(np.zeros(n, np.int32) for n in lengths), np.ones(lengths, bool)
    mask = masks.segments(ids) & masks.blocks(array, 1) & array | masks.causal() | masks.chunks(2)
    mask |= masks.prefix(1) | masks.from_function(lambda b, h, q, k: q > k)
    assert jax.eval_shape(lambda: mask.to_dense(*lengths)).shape == (1, 1, *lengths)


def test_to_dense_keeps_explicit_sharding():
    mesh = jax.make_mesh((2, 2), ("batch", "tokens"), devices=jax.devices("cpu"))

    def shaped(dtype, shape, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    def write_out(query_ids, key_ids, layout, numbers):
        mask = masks.segments((query_ids, key_ids)) & masks.blocks(layout, 4) & masks.chunks(3)
        return (mask | masks.prefix(numbers) & masks.causal()).to_dense(8, query_offset=numbers)

    with jax.set_mesh(mesh):
        dense = jax.eval_shape(
            write_out,
            shaped(np.int32, (2, 8), "batch", "tokens"),
            shaped(np.uint32, (8,)),
            shaped(bool, (2, 1, 2, 2), "batch"),
            shaped(np.int32, (2,), "batch"),
        )
    assert dense.sharding.spec == jax.P("batch", None, "tokens", None)
