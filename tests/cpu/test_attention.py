import jax.numpy as jnp
import numpy as np
import pytest

from jquant.array.ops import cpu
from tests.reference import normal

TOPS = {jnp.int8: 127, jnp.float8_e4m3fn: 448}


def cached(x, dtype):
    """What the kernel is given, what that stands for, and the peaks if there are any."""
    if dtype not in TOPS:
        return x.astype(dtype), x.astype(dtype).astype(np.float64), []
    peaks = np.abs(x).max(-1, keepdims=True)
    codes = (x / peaks * TOPS[dtype]).astype(dtype)
    return codes, codes.astype(np.float64) * peaks / TOPS[dtype], [peaks]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, *TOPS])
@pytest.mark.parametrize(("heads", "kv_heads", "depth"), [(15, 5, 64), (7, 1, 80), (2, 2, 16)])
def test_attention_against_float64(heads, kv_heads, depth, dtype, each_instruction_set):
    queries = normal(2, 40, heads, depth)
    keys, k, key_peaks = cached(normal(2, kv_heads, 700, depth, seed=1), dtype)
    values, v, value_peaks = cached(normal(2, kv_heads, 700, depth, seed=2), dtype)
    mask = np.arange(700) < np.arange(80).reshape(2, 40, 1) * 9
    mask[1, :, [*range(9), *range(40, 600)]] = False
    k, v = (np.repeat(a, heads // kv_heads, axis=1) for a in (k, v))
    weights = np.exp(queries.swapaxes(1, 2) @ k.swapaxes(2, 3)) * mask[:, None]
    want = (weights / weights.sum(-1, keepdims=True).clip(1e-300) @ v).swapaxes(1, 2)
    for isa in each_instruction_set():
        got = cpu.attend(*map(jnp.asarray, (queries, keys, values, mask, *key_peaks, *value_peaks)))
        np.testing.assert_allclose(got, want, atol=2e-5, err_msg=isa)


@pytest.mark.parametrize(("cap", "sinks"), [(3.0, None), (50.0, [-99, 0, 4, 99]), (None, [1] * 4)])
def test_soft_caps_and_sinks_against_float64(cap, sinks, each_instruction_set):
    queries, (keys, values) = normal(1, 9, 4, 16), normal(2, 1, 2, 300, 16, seed=1)
    mask = np.arange(300) < np.arange(9).reshape(1, 9, 1) * 37
    scores = np.float64(queries).swapaxes(1, 2) @ keys.repeat(2, 1).mT
    weights = np.exp(scores if cap is None else cap * np.tanh(scores / cap)) * mask[:, None]
    totals = weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None, None] if sinks else 1e-300)
    want = (weights / totals @ values.repeat(2, 1)).swapaxes(1, 2)
    scoring = dict(cap=cap and jnp.float32(cap), sinks=sinks and jnp.float32(sinks))
    for isa in each_instruction_set():
        got = cpu.attend(*map(jnp.asarray, (queries, keys, values, mask)), **scoring)
        np.testing.assert_allclose(got, want, atol=2e-5, err_msg=isa)
