import jax.numpy as jnp
import pytest

from pallas_kernels import tiles
from pallas_kernels.tiles import Card, Problem, Tiles

CARD = Card("NVIDIA H100 80GB HBM3", (9, 0), 132)
DECODING = Problem(bits=4, stack=1, rows=1, inputs=4096, outputs=4096)


@pytest.fixture(autouse=True)
def _no_tables(monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "TABLES", tmp_path / "tables")


def test_the_inputs_are_split_only_to_fill_the_card():
    few = tiles.choose(DECODING, CARD)
    assert few.splits * DECODING.outputs // few.outputs >= CARD.cores
    assert tiles.choose(DECODING._replace(outputs=128256), CARD).splits == 1
    assert tiles.choose(DECODING._replace(inputs=576), CARD).splits == 1


def test_a_table_overrides_the_rule_for_its_own_card_and_sizes():
    tuned = Tiles(8, 128, 128, 16)
    tiles.record(DECODING, CARD, tuned)
    tiles.record(DECODING._replace(rows=64), CARD, None)
    assert tiles.choose(DECODING._replace(rows=7), CARD) == tuned
    assert tiles.choose(DECODING._replace(rows=40), CARD) is None
    for problem, card in (DECODING._replace(bits=8), CARD), (DECODING, CARD._replace(name="L4")):
        assert tiles.choose(problem, card) == tiles.by_rule(problem, card) != tuned


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match=r"outputs=48\. Choose one of \(64, 128\)"):
        Tiles(8, 48, 128)


@pytest.mark.parametrize("text", ["{", "[]", '{"a": {"rows": 8}}'])
def test_a_damaged_table_is_named(text):
    tiles.TABLES.mkdir()
    tiles.table_path(CARD).write_text(text)
    with pytest.raises(ValueError, match=r"nvidia-h100-80gb-hbm3\.json is damaged"):
        tiles.choose(DECODING, CARD)


@pytest.mark.kernels
def test_the_tuner_records_the_fastest_kernel_that_is_right(monkeypatch):
    from benchmarks import gpu_tune
    from tests.reference import random_weight

    wrong, fast = Tiles(8, 128, 256, 8), Tiles(8, 128, 128, 2)

    def seconds(product, *_):
        return {wrong: 1, fast: 2}.get(product.keywords.get("tiles"), 3)

    monkeypatch.setattr(gpu_tune.timing, "product_seconds", seconds)
    monkeypatch.setattr(gpu_tune.selfcheck, "failure", lambda q, t, _: t == wrong and "differs")
    gpu_tune.tune(jnp.ones((1, 4096)), random_weight("int4", 4096, 16)[0], CARD)
    assert wrong in gpu_tune.candidates(DECODING._replace(outputs=16), CARD)
    assert tiles.choose(DECODING._replace(outputs=16), CARD) == fast
