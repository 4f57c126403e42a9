"""Language models on the GPU path: interpreted for their answers, compiled for their shape."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from benchmarks import gpu_models, random_models
from jquant.architectures.registry import read_architecture
from jquant.array.ops.gpu import support
from jquant.models.generation import steps
from jquant.models.generation.sampling import History, make_sampler
from jquant.models.network.attention import Mask, attend
from jquant.models.network.cache import Cache
from jquant.models.network.layers import Settings
from tests.gpu import interpreter
from tests.gpu.test_dispatch import KERNEL, lowered, on_mesh

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore:.*CPU kernels")]

PROMPTS = [[5, 9, 2], [7]]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return gpu_models.write_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def on_a_gpu(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(support, "can_run", lambda: False)
    yield
    jax.clear_caches()


@pytest.mark.on_jax("newest")
def test_a_model_loaded_with_no_argument_generates_xlas_tokens(tiny):
    xla = jquant.load_model(tiny, "int4", jnp.bfloat16, implementation="xla")
    with interpreter.as_a_card() as traced:
        got = jquant.load_model(tiny, "int4").generate_ids(PROMPTS, 3)
    np.testing.assert_array_equal(got, xla.generate_ids(PROMPTS, 3))
    assert len(np.unique(got)) > 2
    assert set(traced) == {"quantized_matvec", "quantized_matmul", "attention", "rms_norm"}


def step(lm):
    def run(params, cache, tokens, sampler):
        stops = jnp.zeros(lm._model.vocabulary + 1, bool)
        history = History(tokens.astype(np.uint32), tokens, stops[None, 1:])
        work = steps.Run(tokens, tokens, stops, 4, 1)
        return steps.decode(lm._decoder, params, cache, work, sampler, history)

    return run


@pytest.mark.compiler
@pytest.mark.on_jax("newest")
def test_a_layer_is_nine_launches_and_only_the_choice_of_a_token_branches(on_a_gpu):
    from tests.gpu import compiler

    def launches(layers):
        fields = random_models.TINY | dict(num_hidden_layers=layers, hidden_size=256)
        lm = random_models.language_model(fields, "int4", jnp.bfloat16)
        arguments = lm.params, lm.init_cache(1, 512), jnp.ones(1, jnp.int32), make_sampler()
        hlo = compiler.compile_for("sm_90", step(lm), *arguments).hlo
        [body] = (part for part in hlo.split("\n\n") if KERNEL in part)
        return re.findall(r" (fusion|custom-call|copy|conditional|while)\(", body), body

    (few, _), (more, body) = launches(1), launches(3)
    assert len(more) - len(few) == 2 * 9
    assert len(re.findall("custom-call.*quantized_matvec", body)) == 3 * 4 + 1
    assert "while" not in more
    assert "custom-call" not in more[more.index("conditional") :]


@pytest.mark.compiler
@pytest.mark.on_jax("newest")
@pytest.mark.parametrize(("tokens", "rounding"), [(1, None), (1, "int8"), (16, None)])
def test_attention_makes_no_copy_of_a_long_cache(on_a_gpu, tokens, rounding):
    from tests.gpu import compiler

    model = read_architecture(random_models.LLAMA_3_8B | dict(num_hidden_layers=1))
    rounding = jquant.QuantConfig.from_dict({"kv_cache": "int8"})._kv_cache if rounding else None
    cache = jax.eval_shape(lambda: Cache.empty(model, 8, 8192, jnp.bfloat16, rounding)).layers[0]
    new = [jax.ShapeDtypeStruct((8, tokens, heads, 128), jnp.bfloat16) for heads in (32, 8, 8)]
    mask = Mask(np.ones((8, tokens, 8192), bool), np.ones((8, tokens), np.int32))
    settings = Settings(np.dtype(jnp.bfloat16), "fast", "auto")
    program = compiler.compile_for("sm_90", lambda *a: attend(*a, settings), *new, mask, cache)
    assert program.temporary_bytes < 8 * 8 * 8192 * 128 * 2 / 3  # Of the keys alone.


@pytest.mark.compiler
@pytest.mark.on_jax("newest")
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_soft_caps_sinks_and_experts_stay_on_the_kernels(on_a_gpu, name):
    from tests.gpu import compiler

    fields = random_models.TINY | dict(model_type=name, num_hidden_layers=1, head_dim=64)
    lm = random_models.language_model(fields, "int4", jnp.bfloat16)
    hlo = compiler.compile_for(
        "sm_90", lm.apply, lm.params, np.ones((1, 1), np.int32), lm.init_cache(1, 512)
    ).hlo
    # Attention, four products and the head; and the norms before each branch and the head.
    assert len(re.findall(f"custom-call.*{KERNEL}", hlo)) == 1 + 4 + 1 + 3
    assert " while(" not in hlo


@pytest.mark.parametrize("transform", ["vmap", "grad"])
def test_a_step_can_be_mapped_and_differentiated(tiny, on_a_gpu, transform):
    lm = jquant.load_model(tiny, "int4")
    ids, cache = jnp.ones((1, 1), jnp.int32), lm.init_cache(1, 32)

    def logit(scale):
        block = lm.params["model"]["layers_0"] | {"input_layernorm": {"scale": scale}}
        params = lm.params | {"model": lm.params["model"] | {"layers_0": block}}
        return lm.apply(params, ids, cache)[0].sum()

    scale = jnp.ones((2, 128) if transform == "vmap" else 128, jnp.bfloat16)
    assert KERNEL in lowered(getattr(jax, transform)(logit), scale)


def test_a_step_keeps_its_kernels_inside_the_users_own_shard_map(tiny, on_a_gpu):
    lm, rows = jquant.load_model(tiny, "int4"), jax.P("model")
    cache = lm.init_cache(2, 32)
    specs = jax.P(), rows, jax.tree.map(lambda part: rows if part.ndim else jax.P(), cache)
    params, ids = on_mesh(lm.params, jax.P()), on_mesh(jnp.ones((2, 1), jnp.int32), rows)
    options = dict(mesh=ids.sharding.mesh, in_specs=specs, out_specs=specs[1:])
    cache = jax.tree.map(on_mesh, cache, specs[2])
    text = lowered(jax.shard_map(lm.apply, **options), params, ids, cache)
    assert re.search(f"{KERNEL}.*output_operand_alias", text)  # Only attention updates in place.
