"""A cache whose rows are independent. The reference is transformers, on each sequence alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jquant
from jquant.models.network import attention
from jquant.models.network.cache import Cache
from tests.reference import normal, relative_error
from tests.tiny_models import IDS, logits, save_tiny

A, B = IDS.tolist()


def padded(rows, width=8):
    """Padding lies before, between and after the tokens."""
    ids, places = np.full((len(rows), width), -1), [3, 1, 2, 5, 6, 4, 0, 7]
    for row, tokens in zip(ids, rows, strict=True):
        row[sorted(places[: len(tokens)])] = tokens
    return dict(ids=ids, mask=ids >= 0)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sliding")
    reference = save_tiny(folder, "mistral", sliding_window=5, max_position_embeddings=24)
    return jquant.load_model(folder), reference, folder


def stepper(lm):
    step = jax.jit(functools.partial(lm.apply, output="last"), donate_argnames="cache")
    return lambda cache, *rows: step(lm.params, cache=cache, **padded(rows))


@pytest.mark.parametrize("kind", ["float", "int8", "bfloat16", "offloaded"])
def test_rows_are_rolled_back_copied_and_replaced(pair, kind):
    lm, reference, folder = pair
    options = dict(int8=dict(config={"kv_cache": "int8"}), offloaded=dict(offload="disk"))
    options["bfloat16"] = dict(dtype="bfloat16")
    lm = jquant.load_model(folder, **options[kind]) if kind in options else lm
    step = stepper(lm)

    def check(result, *sequences):
        assert result[1].lengths.tolist() == list(map(len, sequences))
        want = [logits(reference, [each])[0, -1:] for each in sequences]
        assert relative_error(result[0], np.stack(want)) < (
            0.05 if kind in ("int8", "bfloat16") else 1e-5
        )
        return result[1]

    cache = check(step(lm.init_cache(2, 16), A[:8], B[:3]), A[:8], B[:3])
    cache = jax.jit(Cache.truncate, donate_argnums=0)(cache, np.array([6, 99]))
    cache = check(step(cache, B[:2], B[3:10]), A[:6] + B[:2], B[:10])
    cache = check(step(cache.take([1, 1]), A[:6], B[10:11]), B[:10] + A[:6], B[:11])
    _, small = lm.apply(lm.params, [A[:4]], lm.init_cache(1, 4))
    cache = jax.jit(Cache.put, donate_argnums=0)(cache, np.array([0]), small)
    check(step(cache, A[4:6], B[11:12]), A[:6], B[:12])


@pytest.mark.parametrize(("slots", "implementation"), [(12, "auto"), (40, "xla")])
def test_a_row_that_overruns_spoils_no_other_and_can_be_used_again(pair, slots, implementation):
    lm, reference = jquant.load_model(pair[2], implementation=implementation), pair[1]
    step, cache = stepper(lm), lm.init_cache(2, slots)
    for at in range(4):
        result, cache = step(cache, [1, 2, 3, 500 if at == 3 else 4] * 2, B[at : at + 1])
        assert np.isnan(result[0]).all() == (8 * (at + 1) > min(slots, 24))
        assert relative_error(result[1], logits(reference, [B[: at + 1]])[0, -1:]) < 1e-5
    result, _ = step(cache.truncate(0), A[:2], [])
    assert relative_error(result[0], logits(reference, [A[:2]])[0, -1:]) < 1e-5


def test_a_cache_with_gaps_from_an_earlier_release_goes_on(pair):
    lm, reference, _ = pair
    _, cache = lm.apply(lm.params, [A[:4]], lm.init_cache(1, 16))
    spread = [9, 0, 1, 9, 2, 3, *[9] * 10]
    layers = jax.tree.map(lambda part: part[:, :, spread], cache.layers)
    old = dataclasses.replace(cache, layers=layers, real=cache.real[:, spread], filled=np.int32(7))
    for length in 4, 3:
        got, _ = lm.apply(lm.params, [A[length:8]], old.truncate(length))
        assert relative_error(got, logits(reference, [A[:8]])[:, length:]) < 1e-5


@pytest.mark.optimized
@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "granitemoe"])
def test_a_rows_logits_are_the_same_bits_in_any_batch_and_any_chunks(kind, tmp_path):
    """Wide enough that XLA would sum the batch's norms in another way."""
    save_tiny(tmp_path, kind, hidden_size=576, num_hidden_layers=1)
    lm = jquant.load_model(
        tmp_path, {"rules": [{"match": "*", "scheme": "int8", "method": "minmax"}]}
    )
    whole, _ = lm.apply(lm.params, IDS[:, :8], lm.init_cache(2, 8))
    cache = lm.init_cache(1, 8)
    for at in range(8):
        alone, cache = lm.apply(lm.params, IDS[:1, at : at + 1], cache)
        np.testing.assert_array_equal(alone[0, 0], whole[0, at])


def test_hidden_states(pair):
    lm, reference, _ = pair
    want = reference.model(torch.tensor(IDS)).last_hidden_state.numpy()
    assert relative_error(lm.apply(lm.params, IDS, output="hidden")[0], want) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_donated_cache_is_never_copied(pair, dtype):
    lm = jquant.load_model(pair[2], dtype=dtype)
    cache, one = (jax.eval_shape(lambda n=n: lm.init_cache(n, 4096)) for n in (4, 1))
    calls = [
        (lambda cache, params, ids: lm.apply(params, ids, cache), lm.params, np.ones((4, 1), int)),
        (Cache.truncate, np.ones(4, int)),
        (Cache.put, np.ones(1, int), one),
    ]
    # To put bfloat16 rows on a CPU, XLA converts the whole array.
    for function, *args in calls[: 2 if dtype == "bfloat16" else 3]:
        program = jax.jit(function, donate_argnums=0).lower(cache, *args).compile()
        keys = cache.layers[0][0]
        assert program.memory_analysis().temp_size_in_bytes < keys.size * keys.dtype.itemsize / 2


def test_spans_read_only_what_is_filled():
    queries, keys, values = normal(2, 3, 4, 8), normal(2, 2, 1300, 8), normal(2, 2, 1300, 8, seed=1)
    for first, last in (0, 5), (90, 700), (600, 1298):
        allowed = (np.arange(1300) >= first) & (np.arange(1300) <= last + np.arange(3)[:, None] - 1)
        allowed = np.stack([allowed, allowed & (np.arange(1300) < last - 2)])
        k, v = (np.float64(each).repeat(2, 1) for each in (keys, values))
        weights = np.exp(queries.swapaxes(1, 2) @ k.mT) * allowed[:, None]
        want = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2)
        got = jax.jit(attention.span_attention)(queries, (keys, values), allowed, attention.PLAIN)
        assert relative_error(got, want) < 1e-5
    program = jax.jit(attention.span_attention).lower(
        queries, [jnp.zeros((2, 2, 2**16, 8))] * 2, np.zeros((2, 3, 2**16), bool), attention.PLAIN
    )
    assert program.compile().memory_analysis().temp_size_in_bytes < 2 * 2 * 2**16 * 8 * 4 / 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: cache.truncate(-1), "lengths must be from 0"),
        (lambda cache: cache.truncate([1, 2, 3]), "one length or 2"),
        (lambda cache: cache.truncate(1.5), "lengths must be an integer"),
        (lambda cache: cache.take([2]), "rows must be from -2 to 1, not 2"),
        (lambda cache: cache.take([True, False]), "rows must be an integer"),
        (lambda cache: cache.put([0], cache), "2 rows of 8 slots does not fit 1 rows"),
        (lambda cache: cache.put([0], cache.layers), "same model"),
    ],
)
def test_mistakes(pair, call, message):
    with pytest.raises(ValueError, match=message):
        call(pair[0].init_cache(2, 8))
