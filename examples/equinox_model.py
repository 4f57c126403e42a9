"""An Equinox model, which knows nothing of jquant, packed by what it does with its weights."""

import equinox as eqx
import jax
import jax.numpy as jnp

import jquant


class Model(eqx.Module):
    table: eqx.nn.Embedding
    mlp: eqx.nn.MLP

    def __init__(self, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.table = eqx.nn.Embedding(1000, 128, key=first)
        self.mlp = eqx.nn.MLP(128, 128, 512, depth=1, activation=jax.nn.gelu, key=second)

    def __call__(self, token: jax.Array) -> jax.Array:
        return self.table.weight @ self.mlp(self.table(token))  # The head is tied to the table.


def forward(model: Model, ids: jax.Array) -> jax.Array:
    return jax.vmap(model)(ids)


model = Model(jax.random.key(0))
rules = [{"match": "table", "scheme": "int8"}, {"match": "*", "scheme": "int4"}]
packed_forward, packed = jquant.quantize_function(forward, model, {"rules": rules}, jnp.array([1]))
print(jquant.summary(packed))

# `packed` is still a `Model`. Its activation is a leaf but no array, which `filter_jit` allows.
ids = jnp.array([1, 2, 3])
logits, expected = eqx.filter_jit(packed_forward)(packed, ids), forward(model, ids)
print(f"Relative error: {jnp.linalg.norm(logits - expected) / jnp.linalg.norm(expected):.1%}")
