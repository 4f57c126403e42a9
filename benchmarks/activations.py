"""What rounded activations and an 8-bit KV cache cost in accuracy.

    python benchmarks/activations.py EVAL_TEXT CALIBRATION_TEXT [RECIPE ...]

Only the blocks' linear layers are quantized, and their weights are rounded with no compensation.
"""

import argparse
from typing import Any

import jax.numpy as jnp

import jquant
from jquant.bench.accuracy import Reference, evaluation_windows
from jquant.config.config import as_config
from jquant.models.calibration.texts import WINDOW, spread, text_windows


def w8a8(**activations: Any) -> dict[str, Any]:
    rule = {"match": "*.[0-9]*.*", "scheme": "int8-channel", "method": "paddle"}
    return {"rules": [rule | {"activations": {"format": "int8", **activations}}]}


RECIPES: dict[str, dict[str, Any]] = {
    "static-rotated": w8a8(scale="abs_max", smooth=0.7, hadamard=64),
    "cache-int8": {"kv_cache": "int8"},
    "llm.int8": w8a8(threshold=6, rounding="ties-away"),
    "dynamic-rotated": w8a8(hadamard=64),
    "static": w8a8(scale="abs_max", smooth=True),
    "cache-static": {"kv_cache": {"format": "int8", "scale": "abs_max"}},
    "cache-fp8": {"kv_cache": "fp8"},
    "dynamic": w8a8(),
}


def needs_data(recipe: dict[str, Any]) -> bool:
    config = as_config(recipe)
    scheme = config.scheme_for("layers.0.q_proj")
    return (scheme.activations if scheme else config._kv_cache).needs_data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("calibration")
    parser.add_argument("recipes", nargs="*", default=list(RECIPES), help=", ".join(RECIPES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help="of each text")
    args = parser.parse_args()
    options: dict[str, Any] = dict(dtype=jnp.float32, precision="exact")
    model = jquant.load_model(args.model, **options)

    reference = Reference(model, evaluation_windows(model, args.text, args.windows, WINDOW))
    samples = spread(text_windows(args.calibration, model._tokenizer, WINDOW), args.windows)
    print(f"{args.model}: perplexity {reference.accuracy.perplexity:.2f}", flush=True)
    for name in args.recipes:
        data = samples if needs_data(RECIPES[name]) else None
        lm = jquant.load_model(args.model, RECIPES[name], calibrate=data, **options)
        perplexity, kl, top1 = reference.compare(lm)
        change = perplexity / reference.accuracy.perplexity - 1
        print(f"{name:16} perplexity {change:+.2%}  KL {kl:.4f}  top-1 {top1:.1%}", flush=True)


if __name__ == "__main__":
    main()
