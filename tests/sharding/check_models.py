"""Language models on a mesh, against the same on one device. test_devices.py runs this file."""

import functools

import jax
import numpy as np
import pytest

import jquant
from jquant.models.weights import state_dict
from tests.architectures import novel
from tests.architectures.listed import NAMES, fields_of
from tests.reference import relative_error
from tests.sharding.helpers import (
    AUTO,
    EXPLICIT,
    IDS,
    LLAMA,
    collectives,
    mesh,
    pack_model,
    run,
    saved,
    share,
    write_model,
)

load = functools.partial(jquant.load_model, precision="exact")
ZERO_3 = {"zero_optimization": {"stage": 3}}
# One sum for the table and two for each layer; and the logits are gathered.
SPLIT = {"all-reduce": 5, "all-gather": 1}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = pack_model(tmp_path_factory.mktemp("packed"), LLAMA)
    one = load(folder)
    return folder, one, one.logits(IDS)


def logits_of(lm):
    return run(lambda params: lm.apply(params, IDS)[0], lm.params)


def check_round_trip(lm, folder, tmp_path):
    lm.save(tmp_path / "again")
    assert saved(tmp_path / "again") == saved(folder)


@pytest.mark.parametrize(("devices", "kind"), [(2, AUTO), (4, EXPLICIT), (8, AUTO)])
def test_tensor_parallel(packed, devices, kind, tmp_path):
    folder, one, expected = packed
    lm = load(folder, mesh=mesh(kind, model=devices))
    logits, compiled = logits_of(lm)
    assert relative_error(logits, expected) < 5e-6
    assert collectives(compiled) == SPLIT
    assert "jquant_matmul" in compiled.as_text()
    # On 8 devices, each of the 4 KV heads is there twice.
    copies = (
        4 * one.params["model"]["layers_0"]["self_attn"]["k_proj"]["kernel"].nbytes * (devices == 8)
    )
    assert share(lm.params) < 1.08 * (share(one.params) + copies) / devices
    check_round_trip(lm, folder, tmp_path)


def test_fully_sharded(packed, tmp_path):
    folder, one, expected = packed
    lm = load(folder, ZERO_3)
    logits, compiled = logits_of(lm)
    assert relative_error(logits, expected) < 5e-6
    # The codes and the scales of 7 weights a layer, and of the tied table once.
    assert collectives(compiled) == {"all-gather": 2 * (2 * 7 + 1)}
    assert share(lm.params) < 1.1 * share(one.params) / 8
    assert "lm_head" not in lm.params
    check_round_trip(lm, folder, tmp_path)


def test_fully_sharded_layers_are_gathered_one_at_a_time(tmp_path):
    lm = load(pack_model(tmp_path, LLAMA | {"num_hidden_layers": 6}), mesh=mesh(fsdp=2))
    compiled = jax.jit(lambda params: lm.apply(params, IDS[:1, :1])[0]).lower(lm.params).compile()
    layer = 2 * share(lm.params["model"]["layers_0"])
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * layer


def test_generation_with_both_splits_and_an_8_bit_cache(packed):
    peaks = np.random.default_rng(0).uniform(2, 8, (2, 2, 4)).tolist()
    config = {"kv_cache": {"format": "int8", "scale": "abs_max", "peaks": peaks}}
    one, lm = load(packed[0], config), load(packed[0], config, mesh=mesh(EXPLICIT, fsdp=2, model=4))
    np.testing.assert_array_equal(lm.generate_ids(IDS, 6), one.generate_ids(IDS, 6))
    assert relative_error(lm.logits(IDS), one.logits(IDS)) < 1e-3
    assert share(lm.init_cache(2, 64).layers) == share(one.init_cache(2, 64).layers) / 8


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (dict(model_type="gpt2", n_embd=48, n_head=3, n_layer=1), dict(data=2, fsdp=2, model=2)),
        (dict(model_type="qwen2", num_attention_heads=9, num_key_value_heads=3), dict(model=8)),
    ],
    ids=["gpt2", "qwen2"],
)
def test_float_models_whose_sizes_do_not_divide(config, sizes, tmp_path):
    small = dict(num_hidden_layers=1, intermediate_size=72, head_dim=16, tie_word_embeddings=False)
    config = (LLAMA | small if config["model_type"] == "qwen2" else {}) | config
    folder = write_model(tmp_path, config | {"vocab_size": 251})
    lm = load(folder, mesh=mesh(**sizes))
    assert relative_error(lm.logits(IDS), load(folder).logits(IDS)) < 5e-6
    check_round_trip(lm, folder, tmp_path)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_rows_of_a_cache_and_a_queue(packed, kind):
    def serve(lm, params, cache):
        _, cache = lm.apply(params, IDS, cache, IDS % 3 > 0)
        cache = cache.put([0], cache.take([1]).truncate(2))
        return lm.apply(params, IDS[:, :1], cache, output="hidden")

    one, lm = packed[1], load(packed[0], mesh=mesh(kind, data=2, model=2))
    want = jax.jit(functools.partial(serve, one))(one.params, one.init_cache(2, 8))
    got = jax.jit(functools.partial(serve, lm))(lm.params, empty := lm.init_cache(2, 8))
    assert relative_error(got[0], want[0]) < 5e-6
    assert got[1].lengths.tolist() == [3, 1 + (IDS[1] % 3 > 0).sum()]
    assert share(got[1].layers) == share(empty.layers)
    assert share(got[1].put(1, got[1].take(0)).layers) == share(empty.layers)
    assert kind == AUTO or share(got[1].take([1, 0]).layers) == share(empty.layers)
    work = [[1, 2, 3], [4], [5, 6]], [4, 2, 3]
    np.testing.assert_array_equal(lm.generate_ids(*work, max_batch=2), one.generate_ids(*work))


@pytest.mark.parametrize("name", NAMES)
def test_every_architecture(name, tmp_path):
    """Three devices divide neither its heads nor its experts."""
    fields = fields_of(name) | {"n_layer" if name == "gpt2" else "num_hidden_layers": 1}
    folder = write_model(tmp_path / "float", fields)
    config = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}
    one, lm = load(folder, config), load(folder, config, mesh=mesh(fsdp=2, model=3))
    got, _ = lm.apply(lm.params, IDS % 96, lm.init_cache(2, 8))
    assert relative_error(got, one.logits(IDS % 96)) < 5e-6
    one.save(tmp_path / "packed")
    check_round_trip(lm, tmp_path / "packed", tmp_path)


@pytest.mark.parametrize("config", [None, "int8"])
def test_each_device_holds_its_share_of_the_experts(config, tmp_path):
    folder = write_model(tmp_path / "float", fields_of("gpt_oss") | {"num_hidden_layers": 1})
    (one := load(folder, config)).save(tmp_path / "one")
    lm = load(tmp_path / "one", mesh=mesh(EXPLICIT, model=4))
    experts = [each.params["model"]["layers_0"]["mlp"]["experts"] for each in (one, lm)]
    assert share(experts[0]) == 4 * share(experts[1])
    assert relative_error(lm.logits(IDS % 96), one.logits(IDS % 96)) < 5e-6
    check_round_trip(lm, tmp_path / "one", tmp_path)


def test_act_order_gathers_activations_and_no_weight(tmp_path):
    folder = pack_model(tmp_path, LLAMA | {"num_hidden_layers": 1}, order=True)
    logits, compiled = logits_of(load(folder, mesh=mesh(model=4)))
    assert relative_error(logits, load(folder).logits(IDS)) < 5e-6
    assert collectives(compiled) == {"all-reduce": 3, "all-gather": 3}
    assert not [
        line
        for line in compiled.as_text().splitlines()
        if " all-gather(" in line and "= f32" not in line
    ]


def test_floats_are_quantized_shard_by_shard(tmp_path, monkeypatch):
    folder = write_model(tmp_path, LLAMA | {"num_hidden_layers": 1})
    config = {"rules": [{"match": "*.down_proj", "scheme": "int4-g128"}]}
    load(folder, config).save(tmp_path / "one")
    shapes, quantize = [], state_dict.quantize_layer

    def watch(name, weight, **options):
        shapes.append(weight.shape)
        return quantize(name, weight, **options)

    monkeypatch.setattr(state_dict, "quantize_layer", watch)
    check_round_trip(load(folder, config, mesh=mesh(model=4)), tmp_path / "one", tmp_path)
    assert shapes == [(128, 128)] * 2


def test_mistakes(packed):
    folder, one, _ = packed
    with pytest.raises(ValueError, match="Name one 'model'"):
        load(folder, mesh=mesh(x=2))
    with pytest.raises(ValueError, match="must be a Mesh"):
        load(folder, mesh=2)
    with pytest.raises(ValueError, match=r"embed_tokens\.embedding does not lie on the mesh"):
        load(folder, mesh=mesh(model=2)).apply(one.params, IDS)


def test_a_new_description_is_split_by_its_roles(tmp_path, monkeypatch):
    novel.register(monkeypatch)
    llama = write_model(tmp_path / "llama", LLAMA)
    lm = load(novel.from_llama(llama, tmp_path / "novel"), mesh=mesh(AUTO, model=2))
    logits, compiled = logits_of(lm)
    assert relative_error(logits, load(llama).logits(IDS)) < 5e-6
    assert collectives(compiled) == SPLIT
