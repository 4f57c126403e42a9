"""What users saved with each release, which every later jquant must open whole."""

import pickle
import subprocess
import sys

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx

import jquant
import torch_bridge
from jquant.cpu import library
from tests.golden import converted, write
from tests.reference import relative_error
from tests.test_golden import EXPECTED, GOLDEN, arrays_in, by_the_manual, product_by_the_manual

IDS, LOGITS = EXPECTED["model.ids"], EXPECTED["model.logits"]


@pytest.fixture(scope="module", params=sorted(f.parent.name for f in GOLDEN.glob("*/step.export")))
def saved(request):
    return GOLDEN / request.param


@pytest.fixture(scope="module")
def objects(saved):
    return pickle.loads((saved / "objects.pickle").read_bytes())


def assert_are_the_params(params, saved):
    arrays = arrays_in(saved / "params.safetensors")
    assert list(params) == ["layer0", "layer1"]
    for name, layer in params.items():
        want = product_by_the_manual(write.X, by_the_manual(arrays, f"{name}.kernel"))
        assert relative_error(write.X @ layer["kernel"], want) < 1e-5


def blank_params():
    return jax.tree.map(jax.numpy.zeros_like, write.packed_params())


def test_a_native_checkpoint(saved):
    assert_are_the_params(jquant.load(saved / "params.safetensors"), saved)


def test_an_orbax_checkpoint(saved):
    with ocp.StandardCheckpointer() as orbax:
        assert_are_the_params(orbax.restore(saved / "orbax", blank_params()), saved)


def test_flax_bytes(saved):
    data = (saved / "params.msgpack").read_bytes()
    assert_are_the_params(flax.serialization.from_bytes(blank_params(), data), saved)


@pytest.mark.parametrize("name", ["params", "sharded"])
def test_pickled_params(name, objects, saved):
    assert_are_the_params(objects[name], saved)


def test_pickled_configs(objects):
    for name, fields in write.CONFIGS.items():
        got, want = objects["configs"][name], jquant.QuantConfig.from_dict(fields)
        assert got.scheme_for("fc") == want.scheme_for("fc") is not None
        assert vars(got) == vars(want)
    assert objects["paddle"].to_dict().items() >= write.CONFIGS["paddle"].items()


def test_pickled_names(objects):
    assert objects["functions"] == {name: getattr(jquant, name) for name in write.FUNCTIONS}
    for name in write.TORCH_FUNCTIONS:
        assert objects["torch functions"][name] is getattr(torch_bridge, name)
    assert objects["format"] == jquant.FORMATS["nf4"]
    assert type(objects["warning"]) is jquant.FallbackWarning


def test_a_pickled_optimizer_state_takes_a_step(objects):
    moq, params = jquant.training.moq(target_bits=4, start_bits=4), {"kernel": write.X}
    updates, _ = moq.update({"kernel": np.zeros_like(write.X)}, objects["moq"][1], params)
    assert len(np.unique(np.round(write.X + updates["kernel"], 5))) <= 16


def test_a_pickled_nnx_model(objects, saved):
    assert relative_error(objects["nnx"](write.X), np.load(saved / "outputs.npz")["nnx"]) < 1e-5


def test_a_language_models_folder(saved):
    lm = jquant.load_model(saved / "model", precision="exact")
    assert relative_error(lm.logits(IDS), LOGITS) < 1e-4


def test_a_pickled_language_model_and_its_cache(objects, saved, tmp_path):
    lm = objects["lm"]
    assert relative_error(lm.logits(IDS), LOGITS) < 1e-4
    logits, _ = lm.apply(lm.params, [[4]], objects["cache"])
    assert relative_error(logits[0, 0], lm.logits([[1, 2, 3, 4]])[0, 3]) < 1e-4
    lm.save(tmp_path / "again")
    assert lm.generate("a", 4) == jquant.load_model(tmp_path / "again", precision="exact").generate(
        "a", 4
    )


@pytest.mark.skipif(bool(library.unsupported_reason()), reason=str(library.unsupported_reason()))
def test_an_exported_step(saved):
    step = jquant.serving.deserialize((saved / "step.export").read_bytes())
    lm = jquant.load_model(saved / "model", precision="exact")
    cache = lm.init_cache(1, 8)
    for part in np.s_[:1, :4], np.s_[:1, 4:8]:
        logits, cache = step.call(lm.params, np.int32(IDS[part]), cache)
        assert relative_error(logits, LOGITS[part]) < 1e-4


def test_torch_files(saved):
    fresh = write.torch_model()
    fresh.load_state_dict(
        {k: v.zero_() if "bias" in k else v for k, v in fresh.state_dict().items()}
    )
    fresh[0].weight = torch.zeros(32, 32)
    fresh.load_state_dict(torch.load(saved / "state_dict.pt", weights_only=True))
    for model in fresh, torch.load(saved / "module.pt", weights_only=False):
        y = model(torch.tensor(write.X)).detach()
        assert relative_error(y, np.load(saved / "outputs.npz")["torch"]) < 1e-5


@pytest.mark.parametrize(
    "code",
    [
        "import pickle; pickle.load(open(saved + '/objects.pickle', 'rb'))",
        "import torch; torch.load(saved + '/module.pt', weights_only=False)",
    ],
)
def test_a_pickle_opens_in_a_process_that_has_imported_nothing(code, saved):
    program = f"saved = {str(saved)!r}; {code}"
    subprocess.run([sys.executable, "-c", program], cwd=GOLDEN.parents[1], check=True)


CONVERTED = GOLDEN / "5d5044e" / "converted"


@pytest.mark.filterwarnings("ignore:.*layers.w is decoded:jquant.FallbackWarning")
def test_a_converted_linen_model_whose_custom_layers_were_packed_by_name():
    module, want = converted.Linen(), np.load(CONVERTED / "outputs.npz")["linen"]
    floats = jax.eval_shape(module.init, jax.random.key(0), converted.IDS)
    # "w" was grouped along its outputs, and "linear" was left in float.
    config = {"rules": [{"match": "linear", "scheme": None}, {"match": "*", "scheme": "int4"}]}
    with ocp.StandardCheckpointer() as orbax:
        _, target = jquant.linen.quantize_model(module, floats, config, converted.IDS)
        with pytest.raises(ValueError, match="not_fused"):
            orbax.restore(CONVERTED / "orbax", target)
        floats["not_fused"] = orbax.metadata(CONVERTED / "orbax").item_metadata["not_fused"]
        _, target = jquant.linen.quantize_model(module, floats, config, converted.IDS)
        restored = orbax.restore(CONVERTED / "orbax", target)
        for saved in restored, jquant.load(CONVERTED / "linen.safetensors"):
            packed, variables = jquant.linen.quantize_model(module, saved, None, converted.IDS)
            assert relative_error(jax.jit(packed.apply)(variables, converted.IDS), want) < 1e-5


def test_a_converted_nnx_model():
    like = jquant.nnx.quantize_model(
        nnx.eval_shape(lambda: converted.nnx_model(nnx.Rngs(0))), "int4"
    )
    pickled = pickle.loads((CONVERTED / "nnx.pickle").read_bytes())
    call = jax.jit(lambda model: model(converted.IDS))
    with pytest.warns(jquant.FallbackWarning, match="decodes all of"):  # The custom layer's weight.
        assert "custom_call" not in call.lower(pickled).as_text()  # It was converted for XLA.
    again = pickle.loads(pickle.dumps(jquant.nnx.quantize_model(pickled, None)))
    for model in jquant.load(CONVERTED / "nnx.safetensors", like=like), pickled, again:
        assert relative_error(call(model), np.load(CONVERTED / "outputs.npz")["nnx"]) < 1e-5
