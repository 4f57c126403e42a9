"""Random chains of moves, that end in a random use, against the same on the decoded weight."""

import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jquant
from jquant.array.views import View
from tests.reference import normal

CONFIG = {"rules": [{"match": "m", "scheme": "int8", "method": "minmax"}]}


def random_shape(rng, size):
    shape = []
    while size > 1:
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return shape


def move(rng, w, i):
    """`i` is a traced 1."""
    axis = rng.randrange(w.ndim)
    size, before = w.shape[axis], (slice(None),) * axis
    end = rng.randint(axis + 1, min(axis + 2, w.ndim))
    merged = random_shape(rng, math.prod(w.shape[axis:end]))
    ids = i * np.array(rng.choices(range(-size - 1, size + 1), k=4)).reshape(
        rng.choice([(4,), (2, 2)])
    )
    moves = [
        lambda: w.transpose(rng.sample(range(w.ndim), w.ndim)),
        lambda: w.reshape(*w.shape[:axis], *merged, *w.shape[end:]),
        lambda: w[(*before, rng.randrange(size))],
        lambda: w[(*before, slice(rng.randrange(size), None, rng.choice([1, 2])))],
        lambda: w[(*before, i)],
        lambda: lax.dynamic_slice_in_dim(w, i, rng.randint(1, size), axis),
        lambda: jnp.take(w, ids, axis, mode=rng.choice(["fill", "clip", "wrap"])),
        lambda: jnp.expand_dims(w, axis),
        lambda: jnp.broadcast_to(w, (2, *w.shape)),
        lambda: jax.jit(lambda w: w * (i + 1.5))(w),
    ]
    return rng.choices(moves, [3, 3, 1, 1, 1, 1, 2, 1, 0.5, 0.5])[0]()


def product(rng, w):
    roles = rng.choices("cfb", [3, 3, 1], k=w.ndim)
    theirs = [axis for axis in range(w.ndim) if roles[axis] != "f"] + [None] * rng.randint(0, 2)
    rng.shuffle(theirs)
    x = normal(*(3 if axis is None else w.shape[axis] for axis in theirs))
    ours = [[a for a in rng.sample(range(w.ndim), w.ndim) if roles[a] == role] for role in "cb"]
    numbers = [(axes, [theirs.index(axis) for axis in axes]) for axes in ours]
    if rng.random() < 0.5:
        return lax.dot_general(w, x, numbers)
    return lax.dot_general(x, w, [pair[::-1] for pair in numbers])


def use(rng, w, i, steps):
    if not (steps and w.ndim):
        return product(rng, w) if w.ndim and rng.random() < 0.8 else w + 1
    if rng.random() < 0.15:
        return lax.map(lambda member: use(rng, member, i, steps - 1), w)
    return use(rng, move(rng, w, i), i, steps - 1)


def program(seed, params, i):
    rng = random.Random(seed)
    return [use(rng, params["m"], i, rng.randint(0, 4)) for _ in range(rng.randint(1, 2))]


@pytest.mark.filterwarnings("ignore::jquant.FallbackWarning")
@pytest.mark.parametrize("seed", range(10))
def test_results_are_the_float_programs(seed):
    rng, fn = random.Random(f"shape {seed}"), functools.partial(program, seed)
    shape, i = rng.choices([1, 2, 3, 4, 6, 8, 32], k=rng.randint(2, 4)), jnp.int32(1)
    packed_fn, packed = jquant.quantize_function(fn, {"m": normal(*shape)}, CONFIG, i)
    floats = {"m": View.of(packed["m"]).floats(jquant.dequantize(packed["m"]))}
    assert np.abs(floats["m"] - normal(*shape)).max() < 0.05
    for got, want in zip(jax.jit(packed_fn)(packed, i), jax.jit(fn)(floats, i), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-4, rtol=1e-4, strict=True)
