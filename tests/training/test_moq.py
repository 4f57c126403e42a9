import json

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jquant
from jquant import training
from tests.moq_traces import RECORDS, TRACES, VECTORS, config_of, names_of, steps_of

W = np.random.default_rng(0).normal(size=(32, 16)).astype(np.float32)
PARAMS = {"dense": {"kernel": W, "bias": W[0]}}
BLOCKS = [f"blocks.{index}" for index in range(3)]


def stepper(transformation, **extra):
    @jax.jit
    def step(params, state, updates, **given):
        updates, state = transformation.update(updates, state, params, **given, **extra)
        return optax.apply_updates(params, updates), state

    return step


def run(transformation, params, steps, change=1e-3, state=None, step=None):
    """The parameters and the state after each step."""
    step, history = step or stepper(transformation), []
    state = transformation.init(params) if state is None else state
    updates = jax.tree.map(lambda p: np.full(p.shape, change, p.dtype), params)
    for _ in range(steps):
        params, state = step(params, state, updates)
        history.append((params, state))
    return history


@pytest.mark.parametrize("name", TRACES)
def test_deepspeeds_traces(name):
    trace, names, steps = TRACES[name], names_of(TRACES[name]), steps_of(name)
    transformation = training.moq(config_of(trace))
    step, state = stepper(transformation), transformation.init(dict.fromkeys(names, W[:4, :8]))
    for i, (before, update, after) in enumerate(steps):
        if "switch_before" in trace:
            assert state.any_precision_switch == trace["switch_before"][i]
        params, updates = (dict(zip(names, each, strict=True)) for each in (before, update))
        extra = dict(overflow=i in trace.get("overflow_steps", ()))
        extra |= {"eigenvalues": np.array(trace["eigenvalues"])} if trace.get("eigenvalues") else {}
        params, state = step(params, state, updates, **extra)
        clock = jax.device_get(state.clock)
        assert (clock.widths == trace["bits"][i]).all()
        assert (clock.thresholds == trace["period"][i]).all()
        assert clock.ratio == pytest.approx(max(trace["ratio"][i], 0), abs=1e-6)
        if "qsteps" in trace:
            assert (clock.time, clock.waiting) == (trace["qsteps"][i], trace["offset"][i] > 0)
        if after is not None:
            np.testing.assert_allclose([params[n] for n in names], after, rtol=0, atol=1e-6)


def test_keywords_count_optimizer_steps_and_a_drop_does_not_recompile(capsys):
    options = dict(start_bits=6, target_bits=3, period=2, offset=3, change_ratio=0.5)
    transformation, traces = training.moq(**options, verbose=True), []
    counted = optax.chain(optax.stateless(lambda u, _: traces.append(1) or u), transformation)
    history = [(p["dense"], state[1]) for p, state in run(counted, PARAMS, 14)]
    assert [s.bits["dense.kernel"] for _, s in history] == [6] * 4 + [5] * 2 + [4] * 4 + [3] * 4
    assert [i + 2 for i, (_, s) in enumerate(history) if s.any_precision_switch] == [5, 7, 11]
    np.testing.assert_allclose(history[1][0]["kernel"], W + 2e-3, atol=1e-6)
    assert len(np.unique(history[-1][0]["kernel"].round(5))) <= 8
    np.testing.assert_allclose(history[-1][0]["bias"], W[0] + 14e-3, atol=1e-5)
    assert len(traces) == 1
    jax.effects_barrier()
    assert capsys.readouterr().out.splitlines() == [
        f"MoQ, step {step}: the weights, {bits + 1} to {bits} bits"
        for step, bits in [(5, 5), (7, 4), (11, 3)]
    ]


def test_a_float_copy_gathers_small_updates_and_all_of_it_resumes(tmp_path):
    options = dict(start_bits=5, target_bits=3, period=2, rounding="stochastic", keep_floats=True)
    transformation = training.moq(**options)
    step = stepper(transformation)
    history = run(transformation, PARAMS, 6, step=step)
    np.testing.assert_allclose(history[-1][1].floats["dense.kernel"], W + 6e-3, atol=1e-5)
    assert (history[-1][0]["dense"]["kernel"] != history[-2][0]["dense"]["kernel"]).mean() > 0.2

    (params, state), fresh = history[2], transformation.init(PARAMS)
    jquant.save(tmp_path / "state", state)
    from_flax = flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(state))
    for restored in jquant.load(tmp_path / "state", like=fresh), from_flax:
        resumed = run(transformation, params, 3, state=restored, step=step)
        jax.tree.map(np.testing.assert_array_equal, resumed[-1], history[-1])

    params, skipped = run(transformation, params, 1, np.inf, state, step)[0]
    jax.tree.map(
        np.testing.assert_array_equal, (params, skipped.clock), (history[2][0], state.clock)
    )
    assert skipped.overflows == 1


def test_a_long_schedule_does_not_wrap_round():
    transformation = training.moq(target_bits=2, period=2**30 - 9, blocks=["dense"])
    state = transformation.init(PARAMS)
    state = state._replace(clock=state.clock._replace(time=jnp.int32(2**30 - 9)))
    step = stepper(transformation, eigenvalues=[1.0])
    assert run(transformation, PARAMS, 12, state=state, step=step)[-1][1].bits["dense.kernel"] == 15


def tanh_loss(params):
    h = VECTORS["eigen/x"]
    for block in params["blocks"]:
        h = jnp.tanh(h @ block["weight"].T + block["bias"])
    return jnp.mean((h - VECTORS["eigen/y"]) ** 2)


TANH = {"blocks": [{k: VECTORS[f"eigen/{b}.{k}"] for k in ("weight", "bias")} for b in BLOCKS]}


def test_eigenvalues_are_the_dense_hessians():
    found = training.eigenvalues(tanh_loss, TANH, BLOCKS, max_iter=2000, tol=1e-7)
    np.testing.assert_allclose(found, RECORDS["eigenvalue"]["dense_hessian"], rtol=1e-4)


def test_a_sharp_block_waits_longer_and_other_tensors_do_not():
    params = TANH | {"another": W}
    transformation = training.moq(target_bits=12, period=2, blocks=BLOCKS, tol=1e-5)
    step = stepper(transformation, value_fn=tanh_loss)
    history = run(transformation, params, 4, 0, step=step)
    assert not history[0][1].eigenvalues.any()
    state = history[-1][1]
    np.testing.assert_allclose(state.eigenvalues, RECORDS["eigenvalue"]["normalized"], rtol=1e-2)
    assert list(state.bits.values()) == [14, 14, 15, 14]


def later_config(shared=(), **groups):
    params = dict(start_bits=8, target_bits=4, quantization_period=50)
    groups = {name: dict(params=params, modules=modules) for name, modules in groups.items()}
    parts = dict(shared_parameters=dict(shared, enabled=True), different_groups=groups)
    return {"compression_training": {"weight_quantization": parts}}


def test_rounding_in_the_forward_pass_is_straight_through_at_the_target(tmp_path):
    config = later_config({"quantize_weight_in_forward": "true"}, some=[r"layers\.1$"])
    (tmp_path / "ds.json").write_text(json.dumps(config), "utf-16")
    params = {f"layers_{i}": {"kernel": W} for i in (1, 10)}
    params, _ = run(training.moq(tmp_path / "ds.json"), params, 3, 0.1)[-1]
    want = training.fake_quantize(W + 0.3, 4, later=True)
    np.testing.assert_allclose(params["layers_1"]["kernel"], want, atol=1e-5)
    np.testing.assert_allclose(params["layers_10"]["kernel"], W + 0.3, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "dtype", "scheme"),
    [
        (dict(target_bits=3), np.float32, "int3-tensor-sym"),
        (dict(target_bits=7, symmetric=False, groups=2), jnp.bfloat16, "int8-b16x16-asym"),
        (dict(target_bits=1, later=True, groups=32), np.float32, "int2-b1x16-sym"),
    ],
)
def test_packing_loses_nothing(options, dtype, scheme, tmp_path):
    transformation = training.moq(start_bits=options["target_bits"], **options)
    params, state = run(transformation, {"dense": {"kernel": W.astype(dtype)}}, 2, 0.01)[-1]
    jquant.save(tmp_path / "model", jquant.quantize_tree(params, training.moq_grids(state)))
    q = jquant.load(tmp_path / "model")["dense"]["kernel"]
    assert (str(q.scheme), q.dtype) == (scheme, dtype)
    got, want = np.float32(jquant.dequantize(q)), np.float32(params["dense"]["kernel"])
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-6)
    with pytest.raises(ValueError, match="dense: it is not on the grid"):
        jquant.quantize_tree({"dense": {"kernel": W.astype(dtype)}}, training.moq_grids(state))


def test_packing_frees_donated_weights_but_only_once_all_are_packed():
    transformation = training.moq(start_bits=4, target_bits=4)
    params, state = run(transformation, {"a": {"kernel": W}, "b": {"kernel": -W}}, 1)[0]
    kernel, grids, rest = params["a"]["kernel"], training.moq_grids(state), jnp.ones((4, 4))
    want = np.array(kernel)
    with pytest.raises(ValueError, match="b: it is not on the grid"):
        jquant.quantize_tree(params | {"b": {"kernel": W}}, grids, donate=True)
    packed = jquant.quantize_tree(params | {"c": {"kernel": rest}}, grids, donate=True)
    assert kernel.is_deleted()
    assert not rest.is_deleted()
    np.testing.assert_allclose(jquant.dequantize(packed["a"]["kernel"]), want, rtol=0, atol=1e-6)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.DenseGeneral((2, 16))(x).reshape(x.shape), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, ids):
        scan = nn.scan(Layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=2)
        return scan()(nn.Embed(16, 32)(ids), None)[0]


def test_a_linen_model_packs_into_fused_layers():
    ids = np.arange(4)
    variables = jax.jit(Scanned().init)(jax.random.key(0), ids)
    variables, state = run(training.moq(start_bits=4, target_bits=4, groups=2), variables, 1)[0]
    module, packed = jquant.linen.quantize_model(
        Scanned(), variables, training.moq_grids(state), ids
    )
    assert jquant.summary(packed).count("int4") == 2
    want = jax.jit(Scanned().apply)(variables, ids)
    np.testing.assert_allclose(jax.jit(module.apply)(packed, ids), want, atol=1e-5)


def test_an_nnx_model_trains_and_packs():
    model, x = nnx.Sequential(nnx.Linear(32, 16, rngs=nnx.Rngs(0))), W.T
    chain = optax.chain(optax.sgd(0.1), training.moq(start_bits=3, target_bits=3))
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: (m(x) ** 2).mean())(m)))
    step(model, optimizer)
    packed = jquant.nnx.quantize_model(model, training.moq_grids(optimizer))
    assert packed.layers[0].kernel.get_value().scheme.format == "int3"
    np.testing.assert_allclose(packed(x), model(x), atol=1e-5)


PLAIN = config_of(TRACES["plain"])["quantize_training"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "'target_bits' is missing"),
        (dict(target_bits=4, peroid=2), "Did you mean 'period'"),
        (dict(target_bits=9, start_bits=8), "only falls"),
        (dict(target_bits=2, later=True, rounding="stochastic"), "ternary"),
        (dict(target_bits=4, groups=1000), "dense.kernel: 1000 groups"),
        (dict(target_bits=4, blocks="dense"), "must list names"),
        (dict(target_bits=4, blocks=["dens"]), "Did you mean 'dense'"),
        (dict(target_bits=4, blocks=["dense"]), "value_fn=loss"),
        (dict(config={"zero_optimization": {}}), "exactly one of"),
        (dict(config={"quantize_training": PLAIN}, period=3), "Beside a config"),
        (dict(config={"quantize_training": PLAIN | {"enabled": False}}), "not enabled"),
        (dict(config={"quantize_training": PLAIN | {"quantize_group": 2}}), "'quantize_groups'"),
        (dict(config={"quantize_training": PLAIN | {"eigenvalue": {"enabled": 1}}}), "layer_num"),
        (dict(config=later_config(a=["dence"])), "match no layer"),
        (dict(config=later_config(a=["dense"], b="*")), "in two of"),
        (dict(config=later_config(a=["("])), "not a regular expression"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        run(training.moq(**arguments), PARAMS, 1)


def test_a_width_with_no_format_cannot_be_packed():
    with pytest.raises(ValueError, match="at 16 bits"):
        jquant.quantize_tree(PARAMS, training.moq_grids(training.moq(target_bits=4).init(PARAMS)))
