import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jquant
from jquant.formats import bitstream
from jquant.formats.layout import LAYOUTS
from tests.reference import normal, random_weight, write_codes


@given(st.sampled_from([2, 3, 4, 5, 6, 8, 12]), st.integers(1, 100), st.integers(1, 150))
def test_the_file_layout_and_the_memory_layout_hold_the_same_codes(bits, inputs, outputs):
    codes = np.random.default_rng(0).integers(0, 2**bits, (2, outputs, inputs))
    stream = write_codes(codes, bits)
    np.testing.assert_array_equal(bitstream.pack(codes, bits), stream)
    np.testing.assert_array_equal(bitstream.unpack(stream, bits, inputs), codes)
    words = bitstream.to_panels(stream, bits)
    padded = LAYOUTS["panels"].unpack(words, bits)
    np.testing.assert_array_equal(padded[:, :inputs, :outputs], codes.swapaxes(1, 2))
    np.testing.assert_array_equal(LAYOUTS["panels"].pack(padded, bits), words)
    np.testing.assert_array_equal(bitstream.from_panels(words, bits, inputs, outputs), stream)


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [("int4", 4.5), ("int3-g64-asym", 3.5), ("fp6", 6.5), ("fp12", 12.5), ("mxfp4", 4.25)],
)
def test_memory_file_and_compiled_sizes_agree(scheme, bits, tmp_path):
    q = jquant.quantize(normal(1024, 1024), scheme, method="minmax")
    assert q.nbytes == 1024 * 1024 * bits / 8
    memory = jax.jit(jquant.dequantize).lower(q).compile().memory_analysis()
    assert memory.argument_size_in_bytes == q.nbytes
    jquant.save(tmp_path / "q", {"w": q})
    assert 0 < sum(file.stat().st_size for file in (tmp_path / "q").iterdir()) - q.nbytes < 1000


def test_attributes_and_transposition():
    q, w = random_weight("int4", 3, 40, 5)
    assert (q.shape, q.T.shape, q.ndim, q.size, q.dtype) == (
        (3, 40, 5),
        (3, 5, 40),
        3,
        600,
        np.float32,
    )
    assert q.T.codes is q.codes
    assert repr(q) == "QuantArray(int4-g32-sym, float32[3, 40, 5])"
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), q, q)
    np.testing.assert_array_equal(jquant.dequantize(stacked.T), np.stack([w, w]).swapaxes(2, 3))


def test_a_cast_of_the_whole_tree_raises_at_the_next_use(tmp_path):
    damaged = jax.tree.map(lambda part: part.astype(jnp.bfloat16), random_weight("int4", 32, 5)[0])
    uses = jquant.dequantize, lambda q: normal(32) @ q, lambda q: jquant.take(q, [0])
    for use in *uses, lambda q: jquant.save(tmp_path / "q", q):
        with pytest.raises(ValueError, match="became bfloat16"):
            use(damaged)


def test_leaves_that_do_not_fit_together_are_refused():
    q, _ = random_weight("int4", 64, 16)
    with pytest.raises(ValueError, match="leading axes only"):
        jquant.dequantize(jax.tree.map(lambda part: jnp.stack([part] * 3, axis=-1), q))


def test_flax_serialization_uses_the_file_layout():
    (q, w), (blank, _) = random_weight("int6", 40, 5), random_weight("int6", 40, 5, seed=1)
    assert flax.serialization.to_state_dict(q)["codes"].shape == (5, 30)
    data = flax.serialization.to_bytes({"w": q})
    restored = flax.serialization.from_bytes({"w": blank}, data)
    np.testing.assert_array_equal(jquant.dequantize(restored["w"]), w)
    with pytest.raises(ValueError, match=r"target is QuantArray.fp6"):
        flax.serialization.from_bytes({"w": random_weight("fp6", 40, 5)[0]}, data)


def test_orbax_restores_the_same_format_and_refuses_another(tmp_path):
    q, w = random_weight("int4", 40, 5)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "q", {"w": q})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "q", {"w": random_weight("int4", 40, 5, seed=1)[0]}
        )
        np.testing.assert_array_equal(jquant.dequantize(restored["w"]), w)
        with pytest.raises(ValueError, match="nf4"):
            checkpointer.restore(tmp_path / "q", {"w": random_weight("nf4", 40, 5)[0]})
