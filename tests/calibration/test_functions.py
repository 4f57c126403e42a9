"""Each kind of product that `quantize_function` fuses is calibrated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jquant
from tests.inputs_reference import config_of
from tests.reference import relative_error
from tests.twins import twin

pytestmark = pytest.mark.filterwarnings("error:.*rounded without calibration")

RNG = np.random.default_rng(0)
ROWS = 1024
# Each quarter of the rows lies near a subspace of its own, so another quarter's fit would not do.
MIXING = RNG.normal(size=(4, 32, 32)) * np.geomspace(0.5, 0.002, 32)[:, None]
*BATCHES, X = np.float32(RNG.normal(size=(3, 4, ROWS // 4, 32)) @ MIXING).reshape(3, ROWS, 32)
SIZES, EXPERT = np.full(4, ROWS // 4, np.int32), np.repeat(np.arange(4), ROWS // 4)


def convert(fn, shape, batches, config="int3"):
    floats = {"w": jnp.asarray(np.random.default_rng(1).normal(0, 0.2, shape), jnp.float32)}

    def model(params, *args):
        return fn(params["w"], *args)

    return model, floats, *jquant.quantize_function(model, floats, config, calibrate=batches)


def rounded(q, floats):
    """Plain rounding of a weight that is packed by a reshape."""
    w = floats["w"].reshape(q.shape)
    return jquant.quantize(w, "int3", axis=-1 if q.spec.transposed else -2)


def ragged(w, x):
    return lax.ragged_dot(x, w, SIZES)


def two_matrices_each(w, x):
    return ragged(w.transpose(0, 3, 1, 2).reshape(4, 32, 32), x)


def scanned_experts(w, x):
    return lax.scan(lambda _, experts: (None, ragged(experts, x)), None, w)[1]


def gathered(w, x, expert):
    return jnp.einsum("td,tdf->tf", x, w[expert])


def gathered_by_layer(w, x, expert):
    return jnp.stack([jnp.einsum("td,tdf->tf", x, w[layer, expert]) for layer in range(2)])


def patches(w, x):
    image, numbers = x[:256].reshape(256, 1, 2, 16), ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(image, w, (1, 2), "VALID", dimension_numbers=numbers)


def heads(w, x):
    return jnp.einsum("ntd,ndf->tnf", x.reshape(4, -1, 32), w.reshape(4, 32, 32))


KINDS = {
    "ragged": (ragged, (4, 32, 32)),
    "two matrices each": (two_matrices_each, (4, 2, 16, 32)),
    "scanned experts": (scanned_experts, (2, 4, 32, 32)),
    "gathered": (gathered, (4, 32, 32), EXPERT),
    "gathered by layer": (gathered_by_layer, (2, 4, 32, 32), EXPERT),
    "left": (lambda w, x: jax.vmap(lambda row: w @ row)(x[:256]), (32, 32)),
    "scaled": (lambda w, x: x[:256] @ (w * x[0, 0]), (32, 32)),
    "patches": (patches, (1, 2, 16, 32)),
    "split": (heads, (128, 32)),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_it_gains_on_inputs_that_it_has_not_seen(kind):
    fn, shape, *rest = kind
    model, floats, _, fitted = convert(fn, shape, [(x, *rest) for x in BATCHES])
    twins = (twin(floats, each) for each in (fitted, {"w": rounded(fitted["w"], floats)}))
    expected, *got = (jax.jit(model)(each, X, *rest) for each in (floats, *twins))
    assert relative_error(got[0], expected) < relative_error(got[1], expected) / 2


def test_a_loop_that_counts_its_layers_gives_what_a_scan_does():
    def counted(w, x):
        return lax.fori_loop(0, 2, lambda i, x: x + x @ w[i], x[:256])

    def scanned(w, x):
        return lax.scan(lambda x, w: (x + x @ w, None), x[:256], w)[0]

    ours, theirs = (convert(fn, (2, 32, 32), BATCHES)[3]["w"] for fn in (counted, scanned))
    np.testing.assert_array_equal(ours.codes, theirs.codes)


@pytest.mark.parametrize(
    ("fn", "routes"),
    [
        (lambda w, x, sizes: lax.ragged_dot(x, w, sizes), np.array([256, 0, 3, 0], np.int32)),
        (gathered, np.repeat([0, 2], [ROWS - 3, 3])),
    ],
)
def test_experts_with_few_rows_are_rounded_plainly_and_named_once(fn, routes):
    with pytest.warns(UserWarning, match=r"w \[1\] \[2\] \[3\]: rounded without") as caught:
        _, floats, _, fitted = convert(fn, (4, 32, 32), [(x, routes) for x in BATCHES])
    assert len(caught) == 1
    ours, plain = (jquant.dequantize(q) for q in (fitted["w"], rounded(fitted["w"], floats)))
    assert (ours == plain).all((1, 2)).tolist() == [False, True, True, True]


def test_an_expert_with_no_rows_gets_a_static_scale_from_the_others():
    static = config_of({"format": "int8", "scale": "abs_max"}, "int3")
    with pytest.warns(UserWarning, match=r"w \[3\]: rounded without"):
        *_, packed = convert(
            gathered, (4, 32, 32), [(x, EXPERT.clip(0, 2)) for x in BATCHES], static
        )
    np.testing.assert_allclose(packed["w"].input_peak.ravel(), [np.abs(BATCHES).max()] * 4)


def test_a_batch_may_be_a_dict_with_settings_and_the_call_may_have_keywords():
    def model(params, batch, *, gain):
        assert batch["mode"] == "eval"
        return batch["x"][:256] @ params["w"] * (0 if batch["train"] else gain)

    _, floats, _, expected = convert(lambda w, x: x[:256] @ w, (32, 32), BATCHES)
    batches = [{"x": x, "mode": "eval", "train": False} for x in BATCHES]
    _, got = jquant.quantize_function(model, floats, "int3", calibrate=batches, gain=2.0)
    np.testing.assert_array_equal(got["w"].codes, expected["w"].codes)


def test_a_product_inside_shard_map_is_rounded_with_a_warning():
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = dict(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    with pytest.warns(UserWarning, match="w: rounded without calibration, .* shard_map"):
        _, floats, _, fitted = convert(
            jax.shard_map(lambda w, x: x @ w, **specs), (32, 32), BATCHES
        )
    np.testing.assert_array_equal(fitted["w"].codes, rounded(fitted["w"], floats).codes)
