import math

import pytest

from benchmarks.gpu_timing import LAYERS
from pallas_kernels import tiles
from pallas_kernels.tiles import Card, Problem, Strips, Tiles

CARD = Card("NVIDIA H100 80GB HBM3", (9, 0), 132)
DECODING = Problem(bits=4, stack=1, rows=1, inputs=4096, outputs=4096)


@pytest.fixture(autouse=True)
def _no_tables(monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "TABLES", tmp_path / "tables")


@pytest.mark.parametrize("rows", [1, 8, 16])
@pytest.mark.parametrize("layer", ["q, k and v", "o", "gate and up", "down"])
def test_few_rows_fill_the_card(layer, rows):
    problem = Problem(4, 1, rows, LAYERS[layer].inputs, sum(LAYERS[layer].outputs))
    assert tiles.blocks(problem, tiles.by_rule(problem, CARD)) >= (128 if rows > 8 else 132)


def test_a_table_overrides_the_rule_for_its_own_card_and_sizes():
    tuned, few = Strips(8, 64, 8, 3), DECODING._replace(rows=7)
    tiles.record(DECODING._replace(rows=8), CARD, tuned)
    tiles.record(DECODING._replace(rows=64), CARD, None)
    tiles.record(DECODING._replace(rows=128), CARD, Tiles(64, 128))
    assert tiles.choose(few, CARD) == tuned
    assert tiles.choose(DECODING._replace(rows=40), CARD) is None
    assert tiles.choose(DECODING._replace(rows=100), CARD) == Tiles(64, 128)
    for problem, card in (few._replace(bits=8), CARD), (few, CARD._replace(name="L4")):
        assert tiles.choose(problem, card) == tiles.by_rule(problem, card) != tuned


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match=r"outputs=48\. Choose one of \(64, 128\)"):
        Tiles(16, 48)


@pytest.mark.parametrize("text", ["{", "[]", '{"a": {"rows": 8}}'])
def test_a_damaged_table_is_named(text):
    tiles.TABLES.mkdir()
    tiles.table_path(CARD).write_text(text)
    with pytest.raises(ValueError, match=r"nvidia-h100-80gb-hbm3\.json is damaged"):
        tiles.choose(DECODING, CARD)


@pytest.mark.kernels
def test_the_tuner_records_the_fastest_kernel_that_is_right(monkeypatch):
    from benchmarks import gpu_jobs, gpu_tune

    _, wrong, fast, *_ = gpu_tune.candidates(DECODING, CARD)
    times = {str(wrong): gpu_jobs.Failure("the product is off"), str(fast): 2}
    monkeypatch.setattr(gpu_jobs, "results", lambda js, *_: [(j, times.get(j.name, 3)) for j in js])
    gpu_tune.tune("int4", [(LAYERS["o"], 1)], CARD, 1, 60)
    assert tiles.choose(DECODING, CARD) == fast


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:.*CPU kernels")
def test_the_tuner_times_a_product_and_refuses_a_wrong_one(monkeypatch):
    from benchmarks import gpu_timing, gpu_tune

    monkeypatch.setattr(gpu_timing, "ROTATED_BYTES", 1)
    layer = gpu_timing.Layer(64, (16,))
    assert math.isfinite(gpu_tune.seconds("int4", layer, 2, None))
    monkeypatch.setattr(gpu_tune.kernel, "products", lambda x, *_: [x[:, :16]])
    with pytest.raises(ValueError, match="the product is off"):
        gpu_tune.seconds("int4", layer, 2, Strips(8, 16, 4))
