"""The largest eigenvalue of the loss's Hessian, within each block of a model."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jquant.config.training import PowerIteration, block_names, power_iteration
from jquant.training import named
from jquant.training.schedule import block_of
from jquant.utils.values import fields_of

Vector = dict[str, jax.Array]


def eigenvalues(
    loss: Callable[[Any], jax.Array],
    params: Any,
    blocks: Sequence[str],
    key: jax.Array | None = None,
    **iteration: float,
) -> jax.Array:
    """For each block, the eigenvalue of largest magnitude of the Hessian within it.

    Power iteration finds it from Hessian-vector products. Works under `jit`.

    Args:
        loss: From a tree like `params` to a scalar.
        params: The tree of parameters at which the Hessian is taken.
        blocks: Dotted module names, such as `["layers.0", "layers.1"]`.
        key: Seeds the first vector.
        **iteration: It stops after `max_iter` (100) products, or when the eigenvalue changes by
            under `tol` (0.01) of itself. `stability` (1e-6) is added to each vector's norm.

    Returns:
        Float32 [blocks], as `moq`'s `update` takes for `eigenvalues`.
    """
    settings = power_iteration(fields_of(iteration, optional=PowerIteration._fields))
    floats = named.floats(params)
    homes = block_of(floats, block_names("blocks", blocks))
    point = {name: jnp.asarray(floats[name], jnp.float32) for name in homes}
    first = optax.tree.random_like(jax.random.key(0) if key is None else key, point)

    def loss_at(values: Vector) -> jax.Array:
        return loss(
            named.replace(params, {n: v.astype(floats[n].dtype) for n, v in values.items()})
        )

    # A mask picks the block, so that one compiled product serves them all.
    def of_block(block: jax.Array) -> jax.Array:
        def within(vector: Vector) -> Vector:
            return {
                n: jnp.where(jnp.isfinite(v) & (homes[n] == block), v, 0) for n, v in vector.items()
            }

        def product(vector: Vector) -> Vector:
            return within(jax.jvp(jax.grad(loss_at), (point,), (vector,))[1])

        return _iterate(product, within(first), settings)

    return lax.map(of_block, jnp.arange(len(blocks)))


def _iterate(
    product: Callable[[Vector], Vector], first: Vector, settings: PowerIteration
) -> jax.Array:
    def unit(vector: Vector) -> Vector:
        return optax.tree.scale(1 / (optax.tree.norm(vector) + settings.stability), vector)

    def unsettled(state: tuple) -> jax.Array:
        count, _, value, last = state
        moving = (value != 0) & (jnp.abs(value - last) >= settings.tol * jnp.abs(value))
        return (count < settings.max_iter) & moving

    def step(state: tuple) -> tuple:
        count, vector, value, _ = state
        image = product(vector)
        return count + 1, unit(image), optax.tree.vdot(image, vector), value

    # With no earlier value, the first product can never look converged.
    start = 0, unit(first), jnp.float32(jnp.inf), jnp.float32(0)
    return lax.while_loop(unsettled, step, start)[2]
