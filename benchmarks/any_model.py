"""`quantize_function` at int4 on the models of zoo.py: is it right, is it fast, and what it costs.

    python -m benchmarks.any_model [MODEL ...] [--parts check speed trace]

Each result is a line of JSON, with the targets that it "missed". The exit status is 1 if there is
one, or if a model's package is missing. Beside the test group and `qwix`, the models need Python
3.12, `gemma>=4`, `transformers<5` and github.com/jax-ml/bonsai, so an environment of their own.
"""

import argparse
import gc
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jquant
from benchmarks.zoo import KEY, MODELS, TOKEN, Model
from benchmarks.zoo_twin import SCHEME, Size, Twin
from jquant.bench import timing

TINY = Size(vocabulary=512, width=128, heads=4, depth=2)
LARGE = Size(vocabulary=16384, width=1024, heads=16, depth=8)  # At least 66 MB, even packed.
DEEP = TINY._replace(depth=32)
CONFIG = {"rules": [{"match": "*", "scheme": "int4-g32", "method": SCHEME.method}]}
ROUNDS, SECONDS_A_TURN = 5, 0.1
# The twin is close, so that race needs many turns, with no slow rival between them.
TWIN_ROUNDS = 41
# One scale a channel is Qwix's fastest; with int8 activations it uses integer products.
QWIX = {
    "Qwix int4": dict(weight_qtype="int4"),
    "Qwix int8": dict(weight_qtype="int8"),
    "Qwix w8a8": dict(weight_qtype="int8", act_qtype="int8"),
}
# Qwix 0.1.10 fails on a quantized table that is both looked up and multiplied by.
QWIX_FLOATS = "embed|embedder"

Program = tuple[Callable[..., jax.Array], Any]
# Figures, and whether each target is met.
Result = tuple[dict[str, Any], dict[str, bool]]


def is_packed(leaf: Any) -> bool:
    return isinstance(leaf, jquant.QuantArray)


def matrices(params: Any) -> list[Any]:
    return [w for w in jax.tree.leaves(params, is_packed) if w.ndim > 1]


def quantized(model: Model) -> Program:
    return jquant.quantize_function(model.fn, model.params, CONFIG, TOKEN)


def inspect(model: Model, fn: Callable[..., jax.Array], params: Any) -> Result:
    """Whether the weights are packed and fused, and give the float model's outputs once decoded."""

    def decode(w: Any, q: Any) -> Any:
        return jquant.dequantize(q).reshape(w.shape) if is_packed(q) else q

    weights, decoded = matrices(params), jax.tree.map(decode, model.params, params)
    share = sum(w.size for w in weights if is_packed(w)) / sum(w.size for w in weights)
    unfused = [line for line in str(jquant.summary(params)).splitlines() if "not fused" in line]
    ids = jax.random.randint(KEY, (2, 5), 1, TINY.vocabulary)  # Not the example's shape.
    got, expected = jax.jit(fn)(params, ids), jax.jit(model.fn)(decoded, ids)
    error = float(jnp.linalg.norm(got - expected) / jnp.linalg.norm(expected))
    temporaries = jax.jit(fn).lower(params, TOKEN).compile().memory_analysis().temp_size_in_bytes
    largest = max(w.nbytes for w in matrices(model.params))
    figures = {"packed": round(share, 4), "not fused": unfused, "error": float(f"{error:.2g}")}
    figures |= {"temporary bytes": temporaries, "largest float bytes": largest}
    # Stacked biases and norms have two axes too, and stay float.
    met = {"packed": share > 0.99, "fused": not unfused, "outputs": error < 1e-4}
    return figures, met | {"temporaries": temporaries < largest}


def check(build: Callable[[Size], Model]) -> Result:
    model = build(TINY)
    return inspect(model, *quantized(model))


def contender(fn: Callable[..., jax.Array], params: Any) -> timing.Contender:
    # Flat, since some libraries take longer to flatten their trees than a small model to run.
    leaves, structure = jax.tree.flatten(params)
    flat = jax.jit(lambda leaves, ids: fn(structure.unflatten(leaves), ids))
    compiled = flat.lower(leaves, TOKEN).compile()
    return timing.repeated(lambda: compiled(leaves, TOKEN).block_until_ready(), SECONDS_A_TURN)


def with_qwix(options: dict[str, str], module: Any, *args: Any, **kwargs: Any) -> Any:
    import qwix  # Only the bench group has it.

    rules = [qwix.QuantizationRule(module_path=QWIX_FLOATS), qwix.QuantizationRule(**options)]
    return qwix.quantize_model(module, qwix.PtqProvider(rules), *args, **kwargs)


def qwix_contenders(model: Model) -> tuple[dict[str, timing.Contender], dict[str, str]]:
    """Qwix at each setting that takes the model, and why the others do not."""
    if model.rebuild is None:
        return {}, {"Qwix": "takes only Flax modules"}
    contenders, refusals = {}, {}
    for name, options in QWIX.items():
        try:
            fn, params = model.rebuild(partial(with_qwix, options))
            contenders[name] = contender(fn, params)
        except Exception as error:  # Whatever a model's code raises when it meets Qwix's arrays.
            refusals[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
    return contenders, refusals


def speed(build: Callable[[Size], Model]) -> Result:
    """Milliseconds for one token, with weights that do not fit in cache."""
    model = build(LARGE)
    ours, twin = quantized(model), Twin(LARGE, model.design)
    twins = twin.apply, twin.init(KEY, TOKEN)
    sizes = [sum(w.size for w in matrices(params)) for params in (model.params, twins[1])]
    assert abs(sizes[0] / sizes[1] - 1) < 0.002, f"The model and its twin differ in size: {sizes}"
    figures, met = inspect(model, *ours)
    own = {"jquant": contender(*ours)}
    close = timing.race(own | {"QuantDense": contender(*twins)}, TWIN_ROUNDS)
    rivals, refusals = qwix_contenders(model)
    rates = timing.race(own | {"float32": contender(model.fn, model.params)} | rivals, ROUNDS)
    gains = {n: race["jquant"] / race[n] for race in (close, rates) for n in race if n != "jquant"}
    figures["ms"] = {name: round(1000 / rate, 2) for name, rate in rates.items()}
    figures["times as fast as"] = {name: round(gain, 2) for name, gain in gains.items()}
    met |= {"QuantDense": gains["QuantDense"] > 1 / 1.15, "float32": gains["float32"] >= 4}
    return figures | {"not run": refusals}, met


def trace(build: Callable[[Size], Model]) -> Result:
    """Seconds to trace 32 layers, which only the scanned models do not unroll."""

    def seconds(fn: Callable[..., jax.Array], params: Any, tokens: int) -> float:
        jax.clear_caches()
        gc.collect()  # Or the last trace's garbage would be charged to this one.
        ids, start = jnp.tile(TOKEN, tokens), time.perf_counter()
        jax.jit(fn).trace(params, ids)
        return time.perf_counter() - start

    model = build(DEEP)
    programs = (model.fn, model.params), quantized(model)
    # A new length each time, so that no cache of traces can answer.
    rounds = [[seconds(*program, tokens) for program in programs] for tokens in range(2, 7)]
    floats, packed = map(min, zip(*rounds, strict=True))
    figures = {"float32": round(floats, 2), "added": round(packed - floats, 2)}
    return {"seconds": figures}, {"tracing": packed - floats < 1}


def main() -> None:
    parts = {"check": check, "speed": speed, "trace": trace}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    args, failed = parser.parse_args(), False
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {list(MODELS)}")
    print(json.dumps({"machine": timing.machine(), "jax": jax.__version__}))
    for name in args.models or MODELS:
        for part in args.parts:
            try:
                figures, met = parts[part](MODELS[name])
            except ImportError as error:
                figures, met = {"not run": str(error)}, {"installed": False}
            missed = [target for target, reached in met.items() if not reached]
            print(
                json.dumps({"model": name, "part": part, **figures, "missed": missed}), flush=True
            )
            failed |= bool(missed)
    sys.exit(failed)


if __name__ == "__main__":
    main()
