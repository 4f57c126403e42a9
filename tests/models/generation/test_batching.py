import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jquant
from jquant.models.generation.batching import Batch, rows_for, slots_for
from jquant.models.generation.sampling import History, make_sampler, next_token
from jquant.models.network.programs import program
from tests.reference import relative_error
from tests.tiny_models import IDS, greedy, logits, save_tiny


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    reference = save_tiny(folder)
    return jquant.load_model(folder), reference


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mistral", {"sliding_window": 7}), ("gpt2", {}), ("llama", {"head_dim": 8})],
)
def test_unequal_prompts_give_each_ones_own_greedy_tokens(kind, options, tmp_path):
    reference = save_tiny(tmp_path, kind, **options)
    prompts = [[5], IDS[0].tolist(), IDS.ravel().tolist() * 3]
    new = jquant.load_model(tmp_path).generate_ids(prompts, max_new_tokens=19)
    assert new.tolist() == [greedy(reference, prompt, 19) for prompt in prompts]


def test_a_users_own_serving_function(pair):
    lm, reference = pair
    step = jax.jit(lm.apply, donate_argnames="cache")
    mask = np.arange(20) < np.array([[20], [15]])
    first, cache = step(lm.params, IDS[:, :20], cache=(empty := lm.init_cache(2, 150)), mask=mask)
    assert empty.layers[0][0].is_deleted()
    np.testing.assert_allclose(first[mask], logits(reference)[:, :20][mask], atol=1e-4)
    following, cache = step(lm.params, IDS[[0, 1], [20, 15]][:, None], cache=cache)
    np.testing.assert_allclose(following[:, 0], logits(reference)[[0, 1], [20, 15]], atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "dtype", "most"), [("exact", "float32", 1e-5), ("fast", "float16", 0.02)]
)
def test_a_packed_models_cache(precision, dtype, most, tmp_path):
    save_tiny(tmp_path)
    lm = jquant.load_model(tmp_path, "int8", precision=precision)
    got, cache = lm.apply(lm.params, IDS, lm.init_cache(2, 30))
    assert cache.layers[0][0].dtype == dtype
    assert relative_error(got, lm.logits(IDS)) < most


def test_an_overfull_cache_never_passes_for_a_good_one(pair):
    lm, _ = pair
    _, cache = lm.apply(lm.params, IDS, lm.init_cache(2, 30))
    with pytest.raises(ValueError, match="6 free slots"):
        lm.apply(lm.params, IDS, cache)
    assert np.isnan(jax.jit(lm.apply)(lm.params, IDS, cache)[0]).all()


@pytest.fixture
def compiled():
    """The names of the programs that have been compiled since."""
    names = []

    def note(event, seconds, fun_name=None, **_):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def test_new_sizes_and_settings_compile_nothing(tmp_path, compiled):
    save_tiny(tmp_path, num_hidden_layers=1)
    lm = jquant.load_model(tmp_path)
    lm.generate_ids([[1, 2, 3]] * 8, 4)
    assert "jit(decode)" in compiled
    compiled.clear()
    for batch, length in (5, 1), (6, 64), (7, 65), (30, 200):
        settings = dict(temperature=length % 2, top_k=length, top_p=0.9, repetition_penalty=batch)
        lm.generate_ids([[7] * length] * batch, length % 40 + 2, [3], max_batch=7, **settings)
    assert compiled == []
    assert {rows_for(n, 1) for n in range(1, 100)} == {1, 2, 4, 8, 16, 32, 48, 64, 96, 128}
    assert [rows_for(n, devices=3) for n in (2, 3, 6, 7)] == [2, 3, 6, 12]
    assert {slots_for(n) for n in range(1, 9000)} == {
        512,
        1024,
        1536,
        2048,
        3072,
        4096,
        6144,
        8192,
        12288,
    }


def test_a_program_is_freed_when_it_is_dropped():
    def live():
        return len(jax.devices()[0].client.live_executables())

    program(lambda x: x * 3)(np.ones(3))
    gc.collect()
    before = live()
    for size in range(program.cache_info().maxsize):
        program(abs, sizes=size)
    gc.collect()
    assert live() < before


@pytest.mark.parametrize("together", [False, True])
def test_a_finished_rows_place_goes_to_the_next_prompt(pair, together, monkeypatch):
    lm, reference = pair
    monkeypatch.setattr(Batch, "_reads_together", lambda *_: together)
    prompts = [IDS.ravel()[start:].tolist() * 2 for start in (0, 47, 20, 40, 5, 33)]
    counts = [3, 20, 1, 0, 7, 9]
    want = [greedy(reference, prompt, count) for prompt, count in zip(prompts, counts, strict=True)]
    got = lm.generate_ids(prompts, counts, max_batch=2)
    assert got.tolist() == [row + [-1] * (20 - len(row)) for row in want]
    runs = lm._batch(lm._requests(prompts, counts), (), {}, max_batch=2)
    # The answer of 20 keeps one row throughout, and those of 9, 7, 3 and 1 follow in the other.
    assert [{n: len(ids) for n, ids in run.items()} for run in runs] == [
        *({1: 1, 5: 1}, {1: 8, 5: 8}, {4: 1}, {1: 6, 4: 6}, {0: 1}, {1: 2, 0: 2}, {2: 1}, {1: 3})
    ]


def test_a_long_list_waits_its_turn(pair):
    lm, reference = pair
    batch = lm._batch(requests := lm._requests([[5], [6]] * 40, 1), (), {})
    assert [len(run) for run in batch] == [64, 16]
    assert [r.answer for r in requests] == [greedy(reference, [n], 1) for n in (5, 6)] * 40


def test_a_lack_of_memory_names_the_way_out(pair, monkeypatch):
    decoder = type(pair[0]._decoder)
    monkeypatch.setattr(decoder, "empty_cache", lambda *_: jnp.zeros((2**24, 2**24)) + 1)
    with pytest.raises(RuntimeError, match=r"3 rows, each with a cache of 512 .* max_batch"):
        pair[0].generate_ids([[5]] * 3)


def test_a_sample_does_not_depend_on_the_queue(pair):
    prompts, settings = [[5, 6]] * 3, dict(temperature=1.5, repetition_penalty=1.3, seed=4)
    alone, paired = (pair[0].generate_ids(prompts, 12, max_batch=n, **settings) for n in (1, 2))
    assert alone.tolist() == paired.tolist()
    assert len(set(map(tuple, alone))) == 3


@pytest.mark.parametrize("penalty", [1.6, 0.7])
def test_a_repetition_penalty_is_transformers(pair, penalty):
    lm, reference = pair
    options = dict(max_new_tokens=20, repetition_penalty=penalty)
    ids = torch.tensor(IDS)
    want = reference.generate(ids, attention_mask=ids >= 0, eos_token_id=None, **options)[:, 24:]
    assert lm.generate_ids(IDS, **options).tolist() == want.tolist()
    assert lm.generate_ids(IDS, 20).tolist() != want.tolist()


def test_stop_ids(pair):
    lm, reference = pair
    free = [greedy(reference, prompt, 8) for prompt in IDS.tolist()]
    stops = [free[0][2], free[1][5]]
    ends = [min(row.index(stop) for stop in stops if stop in row) for row in free]
    want = [
        row[:end] + [row[end]] * (max(ends) + 1 - end) for row, end in zip(free, ends, strict=True)
    ]
    assert lm.generate_ids(IDS, 40, stops).tolist() == want
    assert lm.generate_ids(IDS, 0).shape == (2, 0)


def test_padding_may_hold_any_id(pair):
    lm, reference = pair
    for apply in lm.apply, jax.jit(lm.apply):
        got, _ = apply(lm.params, np.array([[1, 2, 500]]), mask=np.array([[1, 1, 0]]))
        np.testing.assert_allclose(got[:, :2], logits(reference, [[1, 2]]), atol=1e-4)


def test_logits_that_are_not_finite_stop_generation(pair, monkeypatch):
    lm, _ = pair
    monkeypatch.setitem(lm.params["model"]["norm"], "scale", jnp.full(64, jnp.nan))
    with pytest.raises(ValueError, match="logits are NaN"):
        lm.generate_ids(IDS, 4)


def test_a_seed_repeats_a_sample(pair):
    lm, _ = pair
    one, again, other = (
        lm.generate_ids(IDS[:1], 20, temperature=1.0, seed=s) for s in (1, np.int32(1), 2)
    )
    assert one.tolist() == again.tolist() != other.tolist()


@pytest.mark.parametrize(
    ("temperature", "settings", "odds"),
    [
        (1.0, {}, [1, 4, 2, 3]),
        (0.5, {}, [1, 16, 4, 9]),
        (1.0, dict(top_k=3), [0, 4, 2, 3]),
        (1.0, dict(top_k=1), [0, 1, 0, 0]),
        (1.0, dict(top_p=0.65), [0, 4, 0, 3]),
        (1.0, dict(top_k=3, top_p=0.75), [0, 4, 0, 3]),
        (1.0, dict(top_p=1e-9), [0, 1, 0, 0]),
        (1.0, dict(top_p=1e-40), [0, 1, 0, 0]),
        (1e-300, dict(top_k=10**400, top_p=1e-300), [0, 1, 0, 0]),
        (1e300, dict(top_k=np.int8(3), top_p=jnp.float32(1)), [0, 1, 1, 1]),
        (0.0, {}, [0, 1, 0, 0]),
        (1.0, dict(min_p=0.4), [0, 4, 2, 3]),
        (0.5, dict(min_p=0.4), [0, 16, 0, 9]),
        (1.0, dict(min_p=1), [0, 1, 0, 0]),
        (1.0, dict(min_p=0.4, top_p=0.75), [0, 4, 2, 3]),
        (1.0, dict(repetition_penalty=2), [1, 2, 2, 3]),
    ],
)
def test_sampled_frequencies(temperature, settings, odds):
    rows = np.log(np.tile(np.float32([1, 4, 2, 3]), (20_000, 1)))
    history = History(np.zeros(len(rows), np.uint32), np.arange(len(rows)), rows == rows.max())
    tokens = jax.jit(next_token)(rows, make_sampler(temperature, **settings), history)
    frequencies, want = np.bincount(tokens, minlength=4) / len(rows), np.divide(odds, sum(odds))
    np.testing.assert_allclose(frequencies, want, atol=0.015)
    assert not frequencies[want == 0].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate_ids([[1, 96]]), "token id 96"),
        (lambda lm: lm.logits([[-1]]), "token id -1"),
        (lambda lm: lm.logits([[0.5]]), "integers"),
        (lambda lm: lm.logits([1, 2]), r"\[batch, length\]"),
        (lambda lm: lm.generate_ids([[1], []]), "none empty"),
        (lambda lm: lm.generate_ids([[1] * 250], 7), "context of 256"),
        (lambda lm: lm.generate_ids([[1], [1] * 250], 7), "at index 1: A prompt of 250"),
        (lambda lm: lm.generate_ids([[1]], {1: 9}), "max_new_tokens must be an integer"),
        (lambda lm: lm.generate_ids([[1]], -1), "max_new_tokens"),
        (lambda lm: lm.generate_ids([[1]], top_p=0.9), "Give a temperature"),
        (lambda lm: lm.generate_ids([[1]], temperature=-1), "temperature"),
        (lambda lm: lm.generate_ids([[1]], stop_ids=2), "stop_ids must list"),
        (lambda lm: lm.generate_ids([[1]], temperature=1, seed=jax.random.key(0)), "seed"),
        (lambda lm: lm.generate_ids([[1]], temperature="0.5"), "temperature must be a number"),
        (lambda lm: lm.generate_ids([[1]], temperature=1, top_p=[0.5]), "top_p must be a number"),
        (lambda lm: lm.generate_ids([[1]], temperature=1, top_k=True), "top_k must be an integer"),
        (lambda lm: lm.generate_ids([[1]], 2.5), "max_new_tokens must be an integer"),
        (lambda lm: lm.generate_ids([[1]], stop_ids=[[2], [3, 4]]), "stop_ids must list"),
        (lambda lm: lm.generate_ids([[1]], [2, 3]), "2 numbers for 1 prompts"),
        (lambda lm: lm.generate_ids([[1]], max_batch=0), "max_batch must be an integer from 1"),
        (lambda lm: lm.generate_ids([[1]], temperature=1, min_p=2), "min_p must be"),
        (lambda lm: lm.generate_ids([[1]], repetition_penalty=0), "repetition_penalty must be"),
        (lambda lm: lm.apply(lm.params, [[1]], output="lst"), "Did you mean 'last'"),
        (lambda lm: lm.generate_ids(None), "batch of prompts"),
        (lambda lm: lm.logits([[1], [2, 3]]), "rows of one length"),
        (lambda lm: lm.logits([[1]], mask="all"), "mask must be"),
        (lambda lm: lm.apply(lm.params, [[1]], np.ones((1, 1))), "from init_cache"),
        (lambda lm: lm.init_cache(1, "8"), "length must be an integer"),
        (lambda lm: lm.generate("Hello"), "no tokenizer.json"),
    ],
)
def test_bad_requests(pair, call, message):
    with pytest.raises(ValueError, match=message):
        call(pair[0])
