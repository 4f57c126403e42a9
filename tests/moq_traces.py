"""DeepSpeed's MoQ traces, each with the config that asks for it."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

_FOLDER = Path(__file__).parent / "vectors" / "deepspeed"
VECTORS = load_file(_FOLDER / "moq.safetensors")
RECORDS = json.loads((_FOLDER / "moq.json").read_text())
TRACES = RECORDS["traces"] | {f"later/{k}": v for k, v in RECORDS["traces_later"].items()}


def config_of(trace):
    args = trace["args"]
    mixing = {
        "enabled": "q_mixed_fp16" in args,
        "quantize_change_ratio": args.get("q_change_ratio", 0),
    }
    shared = dict(enabled=True, quantize_groups=args.get("q_groups", 1), fp16_mixed_quantize=mixing)
    if "qsteps" not in trace:
        params = {key: trace[key] for key in ("start_bits", "target_bits", "quantization_period")}
        parts = {
            "shared_parameters": shared | {"quantization_type": args["q_type"]},
            "different_groups": {"all": {"params": params, "modules": ["*"]}},
        }
        return {"compression_training": {"weight_quantization": parts}}
    eigenvalue = dict(enabled="q_eigenvalue" in args, layer_num=args.get("layer_num", 0))
    own = {
        "quantize_bits": {"start_bits": args["q_start_bits"], "target_bits": args["q_target_bits"]},
        "quantize_schedule": dict(
            quantize_period=args["q_period"], schedule_offset=args["q_offset"]
        ),
        "eigenvalue": eigenvalue | {"layer_name": "layer"},
    }
    return {"quantize_training": shared | own}


def names_of(trace):
    """A name for each tensor, which sorts in the order of the calls."""
    layers = enumerate(trace.get("tensor_layers", [0]))
    return [f"embed.w{i}" if layer is None else f"layer.{layer}.w{i}" for i, layer in layers]


def steps_of(name):
    """For each call: the weights before it, their update, and the weights after it or None.

    Each call starts from DeepSpeed's weights. It extrapolates where its ratio is negative, which
    is a defect, so those results are left out.
    """
    trace = TRACES[name]
    prefix, count = f"trace{'_' if '/' in name else '/'}{name}", len(names_of(trace))
    if f"{prefix}/x" not in VECTORS:
        ones = np.ones((count, 4, 8), np.float32)
        return [(ones, 0 * ones, None)] * len(trace["bits"])
    x, updates, results = (VECTORS[f"{prefix}/{part}"] for part in ("x", "update", "weights"))
    x, updates, results = (a.reshape(-1, count, 4, 8) for a in (x, updates, results))
    ratios = trace["ratio"]
    wanted = [None if ratio < 0 else result for ratio, result in zip(ratios, results, strict=True)]
    return list(zip([*x, *results], updates, wanted, strict=False))
