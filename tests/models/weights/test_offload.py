import gc
import mmap
import threading
import weakref

import jax
import numpy as np
import pytest

import jquant
from jquant.array.trees import is_offloaded
from jquant.cli import compile_cache, main
from jquant.config.deepspeed import Placement
from jquant.models.placement import offload_store
from jquant.params.report import rows
from tests.tiny_models import IDS, logits, save_tiny

SIZES = dict(intermediate_size=64, num_key_value_heads=4)
QUICK = {"rules": [{"match": "*", "scheme": "int4", "method": "minmax"}]}
INT4 = dict(num_bits=4, group_size=64, group_dim=1, symmetric=False)


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The folder, the model loaded whole, and its size."""
    folder = tmp_path_factory.mktemp("offload")
    save_tiny(folder / "float", num_hidden_layers=13, tie_word_embeddings=True, **SIZES)
    (lm := jquant.load_model(folder / "float", QUICK)).save(folder / "int4")
    return folder / "int4", lm, resident(lm)


def resident(lm):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(lm.params))


def zero(**offload):
    return {"zero_optimization": {"stage": 3, "offload_param": offload, "overlap_comm": True}}


def test_the_same_tokens_under_a_third_of_the_packed_size(packed):
    folder, whole, size = packed
    lm = jquant.load_model(folder, memory_budget=size // 3)
    block = sum(leaf.nbytes for leaf in jax.tree.leaves(whole.params["model"]["layers_0"]))
    assert size // 3 - block < resident(lm) + 3 * block <= size // 3
    np.testing.assert_array_equal(lm.generate_ids(IDS, 20), whole.generate_ids(IDS, 20))


def test_the_program_holds_one_block_at_a_time(packed):
    folder, _, size = packed
    lm = jquant.load_model(folder, offload="disk")
    program = jax.jit(lm.apply).lower(lm.params, IDS[:1, :1]).compile()
    assert resident(lm) == 64 * 4
    assert program.memory_analysis().temp_size_in_bytes < 2 * size / 13


@pytest.mark.parametrize(("model_type", "place"), [("gpt2", "disk"), ("qwen2", "host")])
@pytest.mark.filterwarnings("ignore:On a CPU")
def test_float_weights_give_transformers_logits(model_type, place, tmp_path):
    sizes = dict(vocab_size=40, **{"n_positions": 32} if model_type == "gpt2" else {})
    model, ids = save_tiny(tmp_path / "float", model_type, **sizes), IDS % 40
    lm = jquant.load_model(tmp_path / "float", offload=place)
    serve = jax.jit(lambda ids: lm.apply(lm.params, ids)[0])
    np.testing.assert_allclose(serve(ids), logits(model, ids), atol=2e-4)
    assert np.isnan(serve(np.full_like(ids, 40))).all()
    whole = jquant.load_model(tmp_path / "float")
    assert rows(lm) == rows(whole)
    lm.save(tmp_path / "saved")
    jax.tree.map(np.testing.assert_equal, *map(params_of, [tmp_path / "saved", tmp_path / "float"]))


def params_of(folder, *args, **options):
    params = jquant.load_model(folder, *args, **options).params
    return jax.tree.map(np.asarray, params)


def test_it_saves_and_sums_up_as_the_whole_model_does(packed, tmp_path):
    folder, whole, _ = packed
    lm = jquant.load_model(folder.parent / "float", QUICK, offload=tmp_path)
    assert jquant.summary(lm) == jquant.summary(whole)
    lm.save(tmp_path / "again")
    jax.tree.map(np.testing.assert_equal, params_of(tmp_path / "again"), params_of(folder))


@pytest.mark.parametrize("budget", [10**6, 1e6, "1MB", " 0.5 MiB", "1000000"])
def test_a_model_that_fits_is_not_offloaded(budget, packed):
    folder, whole, _ = packed
    params = jquant.load_model(folder, memory_budget=budget).params
    jax.tree.map(np.testing.assert_array_equal, params, whole.params)


def test_the_command_line_takes_a_budget(packed, capsys, monkeypatch):
    monkeypatch.setattr(compile_cache, "enable", lambda: None)
    with pytest.raises(SystemExit):
        main(
            ["generate", str(packed[0]), "-p", "Hi", "--memory-budget", "1kB", "--offload", "disk"]
        )
    assert "1.0 kB is too small" in capsys.readouterr().err


def test_a_deepspeed_config_selects_the_place(packed, tmp_path):
    config = zero(device="nvme", nvme_path=str(tmp_path), buffer_count=5, pin_memory=True)
    lm = jquant.load_model(packed[0], config)
    assert is_offloaded(lm.params["model"]["layers_12"]["mlp"]["up_proj"]["kernel"].codes)
    assert not (tmp_path / "jquant").exists()
    with pytest.warns(UserWarning, match="On a CPU"):
        jquant.load_model(packed[0], zero(device="cpu"))
    with pytest.raises(ValueError, match=r"'/no/nvme'.*a folder that exists"):
        jquant.load_model(packed[0], zero(device="nvme", nvme_path="/no/nvme"))


@pytest.mark.parametrize(
    ("section", "want"),
    [
        ({"stage": 2}, Placement()),
        ({"stage": "3", "offload_param": {"device": "none"}}, Placement(True)),
        ({"stage": 3, "offload_param": {"device": "CPU", "nvme_path": "/a"}}, (True, "host", None)),
        (
            {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/a"}},
            (True, "disk", "/a"),
        ),
        ({"stage": 3, "cpu_offload_param": True}, (True, "host", None)),
    ],
)
def test_zero_is_read_beside_weight_quantization(section, want):
    fields = {"weight_quantization": {"quantized_initialization": INT4}}
    config = jquant.QuantConfig.from_dict(fields | {"zero_optimization": section})
    assert config._placement == want
    assert str(config.scheme_for("fc")) == "int4-g64-asym"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(memory_budget=1000), "1.0 kB is too small.*more than 4.* kB"),
        *((dict(memory_budget=bad), "such as '2GB'") for bad in (0, -1, True, "lots", np.nan)),
        (dict(offload="dsik"), "'dsik'. Choose 'host', 'disk'"),
        (dict(offload=True), "Choose 'host', 'disk'"),
        (dict(config=zero(device="nvm")), "Did you mean 'nvme'"),
        (dict(config=zero(devise="cpu")), "Did you mean 'device'"),
        (dict(config={"zero_optimization": {"stage": 2}}), "neither quantizes nor places"),
        (dict(config={"zero_optimization": {"offload_param": {"device": "cpu"}}}), "'stage' 3"),
    ],
)
def test_bad_settings(options, message, packed):
    with pytest.raises(ValueError, match=message):
        jquant.load_model(packed[0], **options)


def test_adapters_are_refused_and_not_ignored(packed):
    lm = jquant.load_model(packed[0], offload="disk")
    with pytest.raises(ValueError, match="Offloaded weights take no adapters"):
        jquant.training.with_adapters(lm.params, {})


def test_the_store_goes_with_its_model(packed):
    lm = jquant.load_model(packed[0], offload="disk")
    jax.eval_shape(lm.apply, params := lm.params, IDS)
    home = weakref.ref(lm._offload._store)
    del lm
    gc.collect()
    assert home() is None
    with pytest.raises(ValueError, match="Keep a reference"):
        packed[1].apply(params, IDS[:1])


def test_the_next_group_is_read_ahead_in_another_thread(tmp_path, monkeypatch):
    readers, real = [], mmap.mmap
    monkeypatch.setattr(
        mmap, "mmap", lambda *a, **k: readers.append(threading.current_thread()) or real(*a, **k)
    )
    store = offload_store.OffloadStore(tmp_path)
    store.set_cycle([store.put([np.full(3, n), np.full((2, 5), n, np.int8)]) for n in range(3)])
    assert [store.stream(n)[1].max() for n in (0, 1, 2, 0, 1)] == [0, 1, 2, 0, 1]
    assert readers.count(threading.current_thread()) == 1
    assert store.stream(0)[0].max() == 0  # Out of turn.
    assert not list(tmp_path.iterdir())
