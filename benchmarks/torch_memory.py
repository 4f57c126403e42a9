"""What `quantize_model` adds to a process's peak memory. Linux only.

    python benchmarks/torch_memory.py [MODEL] [--quant int4] [--dtype float32]

The target is at most twice the largest tensor. Importing JAX, which holds the quantizer, costs the
same for any model, and is shown apart; compiling the quantizer is counted with the conversion.
"""

import argparse
import re
from pathlib import Path

import torch
import transformers

import torch_bridge


def megabytes(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1.024e-3
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", default="int4")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Off the file's mapping, and all resident.
    del parameter
    largest = max(parameter.nbytes for parameter in model.parameters()) / 1e6

    without_jax = megabytes("VmRSS")
    torch_bridge.to_jax(torch.zeros(1))
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    torch_bridge.quantize_model(model, args.quant)
    added, jax = megabytes("VmHWM") - before, before - without_jax
    after = megabytes("VmRSS")
    print(f"largest tensor {largest:.0f} MB; resident {before:.0f} MB, then {after:.0f} MB")
    print(f"the conversion adds {added:.0f} MB to the peak: {added / largest:.2f}x")
    print(f"with {jax:.0f} MB for importing JAX: {(added + jax) / largest:.2f}x")


if __name__ == "__main__":
    main()
