"""Compiles for a card that is not there, and reads the machine code.

Mosaic GPU keeps the first architecture that it compiles for, so a process serves one target.
"""

import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from pallas_kernels.tiles import Card

TARGETS = {
    "sm_80": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108),
    "sm_89": Card("NVIDIA L40S", (8, 9), 142),
    "sm_90": Card("NVIDIA H100 80GB HBM3", (9, 0), 132),
    "sm_100": Card("NVIDIA B200", (10, 0), 148),
    "sm_120": Card("NVIDIA GeForce RTX 5090", (12, 0), 170),
}
TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")


class Kernel(NamedTuple):
    ptx: str
    target: str
    registers: int
    spilled: int
    serialized: bool  # Whether ptxas had to wait after every wgmma.
    loop: list[str]  # The opcodes of the loop over the inputs.
    listing: str
    passes: str  # Mosaic's log of them, if MOSAIC_GPU_DUMP_MLIR_PASSES asked for one.


class Program(NamedTuple):
    hlo: str
    temporary_bytes: int
    kernels: list[Kernel]  # Those of Mosaic GPU.


def device(card):
    major, minor = card.capability
    info = dict(
        core_count=card.cores,
        fpus_per_core=128,
        clock_rate_ghz=1.7,
        threads_per_warp=32,
        threads_per_block_limit=1024,
        threads_per_core_limit=2048,
        registers_per_block_limit=2**16,
        registers_per_core_limit=2**16,
        shared_memory_per_block=48 * 2**10,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_core=card.shared_bytes + 2**10,
        block_dim_limit_x=2**31 - 1,
        block_dim_limit_y=2**16 - 1,
        block_dim_limit_z=2**16 - 1,
        l2_cache_size=50 * 2**20,
        device_memory_size=80 * 2**30,
        memory_bandwidth=3 * 10**12,
    )
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    capability = f"major: {major} minor: {minor} feature_extension: {extension}"
    fields = " ".join(f"{name}: {value}" for name, value in info.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "{card.name}" '
        f"gpu_device_info {{ cuda_compute_capability {{ {capability} }} {fields} }}"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def compile_for(target, function, *arguments):
    """`arguments` are trees of arrays or of their shapes."""
    absent = device(TARGETS[target])
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([absent], "card"), jax.P())
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    with tempfile.TemporaryDirectory() as folder:
        with jax.default_device(absent), mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
            compiled = jax.jit(function).lower(*shapes).compile()
        kernels = [_assemble(path) for path in sorted(Path(folder).glob("*.ptx"))]
    return Program(compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, kernels)


def _assemble(path):
    ptx, binary = path.read_text(), path.with_suffix(".cubin")
    target = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
    log = _run("ptxas", "--verbose", f"--gpu-name={target}", f"--output-file={binary}", path)
    registers, spilled = (
        int(re.search(rf"(\d+) {of}", log)[1]) for of in ("registers", "bytes spill")
    )
    listing = _run("nvdisasm", "--print-code", binary)
    passes = "".join(file.read_text() for file in path.parent.glob(f"{path.stem}.mlir-passes.log"))
    serialized = "serialized" in log
    return Kernel(ptx, target, registers, spilled, serialized, _loop(listing), listing, passes)


def _run(tool, *arguments):
    result = subprocess.run([TOOLS / tool, *arguments], capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def _loop(listing):
    """From the earliest target of a backward branch around the tensor-core code, to the branch."""
    opcodes, labels, longest = [], {}, []
    lines = re.findall(r"^(\.L\w+):|/\*\w{4,}\*/ +(?:@\S+ +)?(\w+)(.*)", listing, re.MULTILINE)
    for label, opcode, operands in lines:
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        if opcode == "BRA" and (start := labels.get(re.search(r"\.L\w+", operands)[0])) is not None:
            body = opcodes[start:]
            # A branch back from past the kernel's end only retries a wait.
            if "EXIT" not in body and {"HMMA", "HGMMA"} & set(body):
                longest = max(longest, body, key=len)
    return longest
