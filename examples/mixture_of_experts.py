"""A mixture-of-experts layer whose experts stay packed. Each token reads only the two it picks."""

import jax
import jax.numpy as jnp

import jquant

EXPERTS, CHOSEN, WIDTH, HIDDEN = 16, 2, 64, 128


def layer(params, x, product):
    """x is [tokens, width]. `product(x, stack, index)` multiplies each row by its own expert."""
    scores, index = jax.lax.top_k(x @ params["router"], CHOSEN)
    rows = jnp.repeat(x[:, None], CHOSEN, axis=1)
    hidden = jax.nn.gelu(product(rows, params["up"], index))
    return jnp.einsum("tc,tcw->tw", jax.nn.softmax(scores), product(hidden, params["down"], index))


def float_product(x, stack, index):
    return jnp.einsum("tci,tcio->tco", x, stack[index])


def packed_product(x, stack, index):
    return jquant.matmul(x, stack, index=index)


def main():
    keys = jax.random.split(jax.random.key(0), 4)
    floats = {
        "router": jax.random.normal(keys[0], (WIDTH, EXPERTS)) / WIDTH**0.5,
        "up": jax.random.normal(keys[1], (EXPERTS, WIDTH, HIDDEN)) / WIDTH**0.5,
        "down": jax.random.normal(keys[2], (EXPERTS, HIDDEN, WIDTH)) / HIDDEN**0.5,
    }
    # The router stays float: it is small, and an error in it would change the choice of experts.
    packed = floats | {name: jquant.quantize(floats[name], "int6") for name in ("up", "down")}
    print(jquant.summary(packed))

    x, run = jax.random.normal(keys[3], (5, WIDTH)), jax.jit(layer, static_argnums=2)
    want, got = run(floats, x, float_product), run(packed, x, packed_product)
    print(f"Relative error: {jnp.linalg.norm(got - want) / jnp.linalg.norm(want):.3f}")

    # For anything but a product, `take` decodes just the experts that are asked for.
    print("Two experts, decoded:", jquant.take(packed["up"], jnp.array([11, 3])).shape)


if __name__ == "__main__":
    main()
