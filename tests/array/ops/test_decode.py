import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from tests.reference import NATIVE, VARIANTS, random_weight

WEIGHTS = [*((name, {}) for name in NATIVE), ("int4-b24x5", {}), ("int8-tensor", {}), *VARIANTS]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6, strict=False)
    assert got.shape == want.shape


@pytest.mark.parametrize(("scheme", "parts"), WEIGHTS)
def test_dequantize_and_take(scheme, parts):
    q, w = random_weight(scheme, 70, 21, **parts)
    indices = np.array([[20, 0], [17, 17]])

    @jax.jit
    def decode(q):
        return jquant.dequantize(q), jquant.take(q, indices), jquant.take(q.T, indices)

    for got, want in zip(decode(q), (w, w[indices], w.T[indices]), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("indices", [1, [], [2, -1, 40, -40, 3, 0]], ids=str)
def test_take_does_what_jnp_take_does(axis, indices):
    q, w = random_weight("int6-asym", 3, 40, 5)
    indices = jnp.array(indices, jnp.int32)
    assert_close(jquant.take(q, indices, axis), jnp.take(w, indices, axis))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_results_are_rounded_once(dtype):
    q, w = random_weight("int8", 40, 5)
    np.testing.assert_array_equal(jquant.dequantize(q, dtype), w.astype(dtype), strict=True)
    np.testing.assert_array_equal(
        jquant.take(q.astype(dtype), [1]), w[[1]].astype(dtype), strict=True
    )


def test_vmap_and_scan():
    q, w = random_weight("nf4", 3, 40, 5)
    assert_close(jax.lax.map(jquant.dequantize, q), w)
    assert_close(jax.vmap(jquant.take)(q, jnp.arange(3)), w[range(3), range(3)])


def test_take_decodes_only_the_rows_asked_for():
    table = jax.eval_shape(lambda: jquant.quantize(jnp.ones((50_000, 1024)), "int4", axis=-1))
    memory = jax.jit(jquant.take).lower(table, jnp.arange(4)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100_000


def test_bad_arguments():
    q, w = random_weight("int4", 40, 5)
    with pytest.raises(ValueError, match="not float32"):
        jquant.take(q, [0.5])
    with pytest.raises(ValueError, match="axis=2"):
        jquant.take(q, [0], 2)
    with pytest.raises(ValueError, match="Expected a QuantArray"):
        jquant.dequantize(w)
