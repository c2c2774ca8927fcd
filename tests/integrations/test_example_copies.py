"""In the example's compiled training step, nothing rearranges the kernels' operands or results."""

import hlo
import jax
import optax
import pytest
from flax import nnx

from examples import gpt, train_gpt

TARGET = "jaxflash_cuda_launch"


@pytest.mark.gpu
@pytest.mark.parametrize("data", [[], ["--packed"]], ids=["windows", "packed"])
def test_the_training_step_moves_no_activation_around_the_kernels(data):
    options = train_gpt.parse_options(["--layers=1", *data], on_gpu=True)
    graph, weights = nnx.split(nnx.eval_shape(lambda: gpt.GPT(options, nnx.Rngs(0))))
    optimizer = train_gpt.make_optimizer(options)
    batch = next(train_gpt.make_batches(b"the quick brown fox\n\n" * 1000, options))

    def loss_of(weights, batch):
        return gpt.mean_loss(nnx.merge(graph, weights), batch)

    def step(weights, moments, batch):
        loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, loss

    lowered = jax.jit(step).lower(weights, jax.eval_shape(optimizer.init, weights), batch)
    activation = options.batch * options.length * options.heads * options.head_size
    forward, backward = hlo.moves_around(
        lowered.compile(train_gpt.NO_TUNING).as_text(), TARGET, least_size=activation // 2
    )
    assert not forward + backward, "\n".join(forward + backward)
