"""Trains a small model whose indexer learns which few keys each query should see.

    python examples/sparse_attention.py

A text starts with facts, each a name and then its value. Filler follows, and then the names again,
in another order: the model must recall each one's value. Facts are drawn anew for each text.

As in DeepSeek V3.2, a dense model is trained first. The indexer then learns to predict its
attention, and at last both are trained with sparse attention. Two more runs start from the same
dense model: one stays dense, and one takes its lists from an indexer that has learned nothing.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflash

WIDTH, HEADS, HEAD_SIZE = 64, 2, 32
INDEXER_HEADS, INDEXER_SIZE = 2, 16
BATCH, TEST_TEXTS = 16, 128

Weights = dict[str, Any]
Forward = Callable[[Weights, jax.Array], tuple[jax.Array, Any]]  # to logits and the indexer's loss


class Task(NamedTuple):
    length: int
    facts: int

    @property
    def vocabulary(self) -> int:
        """As many names as values and as kinds of filler: twice the facts of one text."""
        return 3 * 2 * self.facts

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns texts, and the values of the names that they end with."""
        kinds = self.vocabulary // 3
        names = rng.random((count, kinds)).argsort()[:, : self.facts]
        values = kinds + rng.integers(kinds, size=names.shape)
        stated = np.stack([names, values], -1).reshape(count, -1)
        filler = 2 * kinds + rng.integers(kinds, size=(count, self.length - 3 * self.facts))
        order = rng.random(names.shape).argsort()
        asked, answers = (np.take_along_axis(x, order, 1) for x in (names, values))
        return np.concatenate([stated, filler, asked], 1), answers


def initial_weights(rng: np.random.Generator, vocabulary: int) -> Weights:
    def matrix(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / shape[0] ** 0.5

    return dict(
        embedding=rng.standard_normal((2, vocabulary, WIDTH // 2), np.float32),
        query=matrix(WIDTH, HEADS, HEAD_SIZE),
        key=matrix(WIDTH, 1, HEAD_SIZE),
        value=matrix(WIDTH, 1, HEAD_SIZE),
        output=matrix(HEADS * HEAD_SIZE, vocabulary),
        indexer=dict(
            query=matrix(WIDTH, INDEXER_HEADS, INDEXER_SIZE),
            key=matrix(WIDTH, 1, INDEXER_SIZE),
            weights=matrix(WIDTH, INDEXER_HEADS),
        ),
    )


def project(weights: Weights, texts: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
    """The attention's query, key and value, and the indexer's query, key and weights."""
    # Each token also embeds the one before it, so that one layer can find a value by its name.
    own, before = weights["embedding"]
    x = jnp.concatenate([own[texts], before[jnp.pad(texts[:, :-1], ((0, 0), (1, 0)))]], -1)
    operands = [jnp.tensordot(x, weights[name], 1) for name in ("query", "key", "value")]
    x, indexer = jax.lax.stop_gradient(x), weights["indexer"]  # its loss must not move the model
    query, key, gates = (jnp.tensordot(x, indexer[name], 1) for name in ("query", "key", "weights"))
    return operands, [query, key, gates * (INDEXER_HEADS * INDEXER_SIZE) ** -0.5]


def predict(weights: Weights, attended: jax.Array) -> jax.Array:
    return attended.reshape(*attended.shape[:2], -1) @ weights["output"]


def divergence(head_sums: jax.Array, scores: jax.Array) -> jax.Array:
    """KL(the attention's weights || softmax(scores)). Scores of -inf take no part."""
    target, counts = jax.lax.stop_gradient(head_sums) / HEADS, scores > -jnp.inf
    predicted = jnp.where(counts, jax.nn.log_softmax(scores, where=counts), 0)
    return (jax.scipy.special.xlogy(target, target) - target * predicted).sum(-1).mean()


def dense(weights: Weights, texts: jax.Array) -> tuple[jax.Array, Any]:
    (query, key, value), _ = project(weights, texts)
    return predict(weights, jaxflash.dot_product_attention(query, key, value, is_causal=True)), 0


def warm_up(weights: Weights, texts: jax.Array) -> tuple[jax.Array, Any]:
    """The model is frozen, and the indexer's loss covers all visible keys."""
    (query, key, _), (index_query, index_key, gates) = project(weights, texts)
    target = jaxflash.attention_weights(query, key, is_causal=True, sum_over="heads")
    products = jnp.einsum("bthd,bsd->bths", index_query, index_key[:, :, 0])
    scores = (gates[..., None] * jax.nn.relu(products)).sum(2)
    scores = jnp.where(jnp.tri(texts.shape[1], dtype=bool), scores, -jnp.inf)
    return dense(jax.lax.stop_gradient(weights), texts)[0], divergence(target, scores)


def sparse(k: int, learns_lists: bool, weights: Weights, texts: jax.Array) -> tuple[jax.Array, Any]:
    (query, key, value), (index_query, index_key, gates) = project(weights, texts)
    indices = jaxflash.top_keys(index_query, index_key, gates, k, is_causal=True)
    logits = predict(weights, jaxflash.sparse_attention(query, key, value, indices))
    if not learns_lists:
        return logits, 0
    target = jaxflash.sparse_weights(query, key, indices)
    return logits, divergence(
        target, jaxflash.indexer_scores(index_query, index_key, gates, indices)
    )


def train(
    name: str, forward: Forward, weights: Weights, task: Task, steps: int, rate: float
) -> Any:
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def loss(weights: Weights, texts: jax.Array, answers: jax.Array) -> tuple[jax.Array, Any]:
        logits, indexer_loss = forward(weights, texts)
        recall = optax.softmax_cross_entropy_with_integer_labels(logits[:, -task.facts :], answers)
        return recall.mean() + indexer_loss, (recall.mean(), indexer_loss)

    @jax.jit
    def step(weights: Weights, state: Any, texts: jax.Array, answers: jax.Array) -> Any:
        gradients, losses = jax.grad(loss, has_aux=True)(weights, texts, answers)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, losses

    rng, state = np.random.default_rng([*name.encode()]), optimizer.init(weights)
    started = time.time()
    for _ in range(steps):
        weights, state, losses = step(weights, state, *task.draw(rng, BATCH))
    shown = f"recall loss {losses[0]:.3f}" + (f", indexer's {losses[1]:.3f}" if losses[1] else "")
    print(f"{name:>16}: {shown} after {steps} steps, {time.time() - started:.0f} s", flush=True)
    return weights


def accuracy(forward: Forward, weights: Weights, task: Task) -> float:
    texts, answers = task.draw(np.random.default_rng(1), TEST_TEXTS)
    logits, _ = jax.jit(forward)(weights, texts)
    return float(np.mean(np.asarray(logits)[:, -task.facts :].argmax(-1) == answers))


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns each run's accuracy on new texts."""
    parser = argparse.ArgumentParser(description="Sparse attention with a learned indexer.")
    parser.add_argument("--length", type=int, default=256, help="tokens in a text")
    parser.add_argument("--facts", type=int, default=16, help="in a text")
    parser.add_argument("--keys", type=int, default=8, help="that each query sees")
    parser.add_argument("--steps", type=int, default=600, help="of each stage")
    options = parser.parse_args(argv)
    for name, value in vars(options).items():
        if value < (least := 3 * options.facts if name == "length" else 1):
            parser.error(f"--{name} must be at least {least}, not {value}")
    task, steps = Task(options.length, options.facts), options.steps

    weights = initial_weights(np.random.default_rng(0), task.vocabulary)
    weights = train("dense start", dense, weights, task, steps, 1e-2)
    warmed_up = train("indexer warm-up", warm_up, weights, task, steps, 2e-2)
    runs: dict[str, tuple[Forward, Weights]] = {
        "dense": (dense, weights),
        "learned lists": (partial(sparse, options.keys, True), warmed_up),
        "untrained lists": (partial(sparse, options.keys, False), weights),
    }
    results = {
        name: accuracy(forward, train(name, forward, start, task, steps, 2e-3), task)
        for name, (forward, start) in runs.items()
    }
    print(f"Accuracy, where a sparse query sees {options.keys} of {task.length} keys:")
    for name, share in results.items():
        print(f"{name:>16}: {share:.1%}")
    return results


if __name__ == "__main__":
    main()
