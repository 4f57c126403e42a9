"""A Flax model whose layers hold packed weights, filled from its float twin's parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jquant


class Model(nn.Module):
    dense: type[nn.Dense] = jquant.QuantDense
    embed: type[nn.Embed] = jquant.QuantEmbed

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        table = self.embed(1000, 128, name="table")
        x = table(ids)
        x += self.dense(128, name="down")(nn.gelu(self.dense(512, name="up")(x)))
        return table.attend(x)


ids = jnp.array([[1, 2, 3]])
float_model = Model(nn.Dense, nn.Embed)
float_variables = float_model.init(jax.random.key(0), ids)

rules = [{"match": "table", "scheme": "int8"}, {"match": "*", "scheme": "int4"}]
variables = jquant.quantize_tree(float_variables, {"rules": rules})
print(jquant.summary(variables))

logits, expected = jax.jit(Model().apply)(variables, ids), float_model.apply(float_variables, ids)
print(f"Relative error: {jnp.linalg.norm(logits - expected) / jnp.linalg.norm(expected):.1%}")
