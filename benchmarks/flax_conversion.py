"""One row through converted Flax transformers, against the same models in float32 and in Qwix.

    python benchmarks/flax_conversion.py linen nnx [--mixers]

Each result is a line of JSON, in milliseconds a call. The target is 3x float32, and ahead of Qwix.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import nnx
from flax_models import LinenTransformer, NnxTransformer, Size

import jquant
from jquant.bench import timing

IDS = jnp.array([[7]])
CALLS = 3
# The method changes how long quantizing takes, and nothing else here.
CONFIG = {"rules": [{"match": "*", "scheme": "int4-g32", "method": "minmax"}]}
PRECISIONS = ("exact", "fast")
# One scale a channel is Qwix's fastest; with int8 activations it uses integer products.
QWIX = {
    "Qwix int4": qwix.QuantizationRule(weight_qtype="int4"),
    "Qwix int8": qwix.QuantizationRule(weight_qtype="int8"),
    "Qwix w8a8": qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8"),
}
Programs = dict[str, tuple[Callable[..., jax.Array], Any]]


def linen_programs(size: Size) -> Programs:
    module = LinenTransformer(size)
    floats = jax.jit(module.init)(jax.random.key(0), IDS)
    programs: Programs = {"float32": (module.apply, floats)}
    for precision in PRECISIONS:
        ours, packed = jquant.linen.quantize_model(module, floats, CONFIG, IDS, precision=precision)
        programs[precision] = ours.apply, packed
    for name, rule in QWIX.items():
        # Qwix 0.1.10 fails on a quantized table that linen both looks up and attends to.
        rules = [qwix.QuantizationRule(module_path="embed"), rule]
        theirs = qwix.quantize_model(module, qwix.PtqProvider(rules))
        programs[name] = theirs.apply, jax.jit(theirs.init)(jax.random.key(0), IDS)
    return programs


def nnx_programs(size: Size) -> Programs:
    def program(model: nnx.Module) -> tuple[Callable[..., jax.Array], Any]:
        definition, state = nnx.split(model)
        return lambda state, ids: nnx.merge(definition, state, copy=True)(ids), state

    def convert(model: nnx.Module, rule: qwix.QuantizationRule) -> nnx.Module:
        return qwix.quantize_model(model, qwix.PtqProvider([rule]), IDS)

    model = nnx.jit(lambda: NnxTransformer(size, nnx.Rngs(0)))()
    models = {"float32": model}
    models |= {p: jquant.nnx.quantize_model(model, CONFIG, precision=p) for p in PRECISIONS}
    models |= {name: convert(nnx.clone(model), rule) for name, rule in QWIX.items()}
    return {name: program(model) for name, model in models.items()}


def contender(function: Callable[..., jax.Array], state: Any) -> timing.Contender:
    leaves, structure = jax.tree.flatten(state)
    compiled = jax.jit(lambda leaves, ids: function(structure.unflatten(leaves), ids))

    def run() -> float:
        for _ in range(CALLS):
            compiled(leaves, IDS).block_until_ready()
        return CALLS

    return run


def main() -> None:
    builders = {"linen": linen_programs, "nnx": nnx_programs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="+", choices=list(builders))
    parser.add_argument("--mixers", action="store_true", help="a custom layer in every block")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    for framework in args.frameworks:
        programs = builders[framework](Size(mixers=args.mixers))
        rates = timing.race({name: contender(*p) for name, p in programs.items()}, args.rounds)
        times = {name: round(1000 / rate, 2) for name, rate in rates.items()}
        setting = {"framework": framework, "mixers": args.mixers, "machine": timing.machine()}
        print(json.dumps(setting | times), flush=True)


if __name__ == "__main__":
    main()
