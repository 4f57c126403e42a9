import subprocess
import sys

import jax
import numpy as np
import pytest

import jquant
from jquant import serving
from jquant.cpu import library
from tests.reference import normal
from tests.tiny_models import IDS, save_tiny

pytestmark = pytest.mark.skipif(
    bool(library.unsupported_reason()), reason=str(library.unsupported_reason())
)

SERVER = """
import numpy as np, jquant
step = jquant.serving.deserialize(open("step.bin", "rb").read())
lm = jquant.load_model("int4")
cache, outputs = lm.init_cache(2, 16), []
for ids in np.load("ids.npy"):
    logits, cache = step.call(lm.params, ids, cache)
    outputs.append(logits)
np.save("logits.npy", outputs)
"""


@pytest.fixture(scope="module")
def product():
    q, x = jquant.quantize(normal(64, 48), "int4", method="minmax"), normal(3, 64)
    return serving.export(jax.jit(jquant.matmul))(x, q).serialize(), x, q


def test_a_serving_step_reloads_in_a_new_process(tmp_path):
    save_tiny(tmp_path / "float", intermediate_size=64, num_key_value_heads=4, vocab_size=64)
    rule = {"match": "*", "scheme": "int4", "method": "minmax"}
    rules = [rule | {"match": "*.mlp.*", "activations": "int8"}, rule]
    lm = jquant.load_model(tmp_path / "float", {"rules": rules, "kv_cache": "int8"})
    lm.save(tmp_path / "int4")
    np.save(tmp_path / "ids.npy", runs := IDS[:, :8].reshape(2, 2, 4) % 64)
    step, cache = jax.jit(lm.apply), lm.init_cache(2, 16)
    exported = serving.export(step)(lm.params, runs[0], cache)
    assert "jquant_matmul" in exported.mlir_module()
    assert "jquant_attend" in exported.mlir_module()
    (tmp_path / "step.bin").write_bytes(exported.serialize())

    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, check=True)
    for ids, got in zip(runs, np.load(tmp_path / "logits.npy"), strict=True):
        want, cache = step(lm.params, ids, cache)
        np.testing.assert_array_equal(got, want)


def test_plain_jax_export_serves_the_xla_implementation(product):
    _, x, q = product
    function = jax.jit(lambda x, q: (jquant.matmul(x, q, implementation="xla"), q.T))
    y, turned = jax.export.deserialize(jax.export.export(function)(x, q).serialize()).call(x, q)
    np.testing.assert_allclose(y, x @ np.asarray(jquant.dequantize(q), float), atol=1e-4)
    assert turned.spec == q.T.spec


def test_plain_jax_export_serves_a_language_models_step_on_xla(tmp_path):
    save_tiny(tmp_path, num_hidden_layers=1)
    lm = jquant.load_model(tmp_path, dtype="bfloat16", implementation="xla")
    exported = jax.export.export(jax.jit(lm.apply))(lm.params, IDS, lm.init_cache(2, 32))
    assert "jquant_" not in exported.mlir_module()


def test_the_batch_may_be_symbolic(product):
    _, x, q = product
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 64"), x.dtype)
    reloaded = serving.deserialize(serving.export(jax.jit(jquant.matmul))(rows, q).serialize())
    np.testing.assert_array_equal(reloaded.call(x, q), x @ q)


def test_a_weight_of_another_format_with_the_same_shapes_is_refused(product):
    data, x, _ = product
    with pytest.raises(ValueError, match="same pytree structure"):
        serving.deserialize(data).call(x, jquant.quantize(normal(64, 48), "nf4", method="minmax"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not an export"),
        (lambda data: b"not an export at all", "not an export"),
        (lambda data: data[: len(data) // 2], "not an export"),
        (lambda data: data.replace(b'"layout"', b'"future"'), "another version"),
        (lambda data: data.replace(b"jquant_matmul_v", b"jquant_matmul_w"), "another version"),
    ],
)
def test_bytes_that_cannot_be_served(damage, message, product):
    with pytest.raises(ValueError, match=message):
        serving.deserialize(damage(product[0]))
