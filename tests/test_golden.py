"""Checkpoints of format version 1, which every later jquant must read as this one does."""

import json
import types
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors
import torch

import jquant
import torch_bridge
from jquant.checkpoint.verify import verify
from tests import inputs_reference
from tests.reference import decode, relative_error

GOLDEN = Path(__file__).parent / "golden"
WEIGHTS = sorted(file.stem for file in GOLDEN.glob("weights/*.safetensors"))
_DTYPES = dict(U8="u1", I8="i1", I32="i4", I64="i8", F16="f2", F32="f4", BF16=ml_dtypes.bfloat16)
_DTYPES |= dict(F8_E4M3=ml_dtypes.float8_e4m3fn, F8_E8M0=ml_dtypes.float8_e8m0fnu)


def arrays_in(file):
    return {
        name: np.frombuffer(fields["data"], _DTYPES[fields["dtype"]]).reshape(fields["shape"])
        for name, fields in safetensors.deserialize(file.read_bytes())
    }


EXPECTED = {
    k: v for file in GOLDEN.glob("expected*.safetensors") for k, v in arrays_in(file).items()
}


def by_the_manual(arrays, name):
    """A packed weight as docs/file-format.md describes it, for `reference.decode`."""
    parts = {k.removeprefix(f"{name}."): v for k, v in arrays.items() if k.startswith(f"{name}.")}
    spec = json.loads(parts.pop("spec").tobytes())
    kind, tile, symmetry = spec.pop("scheme").split("-")
    sides = [int(side) for side in tile[1:].split("x") if side.isdigit()]
    tile = {"channel": (None, 1), "tensor": (None, None)}.get(tile, (*sides, 1)[:2])
    bits = parts["codes"].shape[-1] * 8 // spec["shape"][-1]
    scheme = types.SimpleNamespace(format=kind, bits=bits, tile=tile, symmetric=symmetry == "sym")
    return types.SimpleNamespace(scheme=scheme, parts=parts, **{"activations": {}} | spec)


def product_by_the_manual(x, tensor):
    parts = {name: np.float64(part).ravel() for name, part in tensor.parts.items()}
    x = (x - parts.get("input_shift", 0)) * parts.get("input_scale", 1)
    x = x @ inputs_reference.hadamard(tensor.activations.get("hadamard", 1), x.shape[-1])
    peaks = parts.get("input_peak", np.ones(1)).reshape(1, 1, 1, -1)
    x = inputs_reference.rounded(x, peaks, **tensor.activations)
    return x @ decode(tensor) + parts.get("output_shift", 0)


def test_every_format_has_one():
    assert set(jquant.FORMATS) <= set(WEIGHTS)


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_weight(name):
    file, want = GOLDEN / f"weights/{name}.safetensors", EXPECTED[name]
    assert verify(file).arrays >= 4
    q, tensor = jquant.load(file)["w"], by_the_manual(arrays_in(file), "w")
    if name.startswith("inputs"):
        assert relative_error(product_by_the_manual(EXPECTED["x"], tensor), want) < 1e-6
        assert relative_error(jquant.matmul(EXPECTED["x"], q), want) < 1e-5
    else:
        np.testing.assert_allclose(decode(tensor), want, rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(jquant.dequantize(q), want, rtol=1e-6, atol=1e-6)


def test_a_tree():
    assert verify(GOLDEN / "tree").files == ["config.json"]
    tree = jquant.load(GOLDEN / "tree")
    assert tree.pop("embed") is tree.pop("head")
    assert tree.pop("rng") == jax.random.key(7)
    assert tree.pop("bias").tolist() == [0.5, -2]
    assert tree == {"rest": [(1, 2.5), None, {3: "text"}, True]}


def test_a_language_model_in_both_frameworks():
    folder, ids, want = GOLDEN / "model", EXPECTED["model.ids"].copy(), EXPECTED["model.logits"]
    assert "tokenizer.json" in verify(folder).files
    lm = jquant.load_model(folder, precision="exact")
    # The logits without the cache's rounding are 3.5% off.
    assert relative_error(lm.logits(ids), want) < 1e-4
    with torch.no_grad():
        logits = torch_bridge.load_model(folder, precision="exact")(torch.tensor(ids)).logits
    assert relative_error(logits, want) < 1e-4
