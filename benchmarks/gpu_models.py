"""Whole language models on a GPU: their answers against XLA's, and their speed."""

import collections
import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from benchmarks import gpu_jobs, gpu_timing, random_models
from jquant.architectures.registry import read_architecture
from jquant.architectures.tensors import tensor_infos
from jquant.bench import generation, timing
from jquant.checkpoint.writer import write_checkpoint

_PROMPT = "The river runs through the old town, and every spring the people who live there"
_CONTEXT = 128


def write_tiny(folder: Path) -> Path:
    """A float model with random weights."""
    rng, fields = np.random.default_rng(0), random_models.TINY
    tensors = (
        (info.name, np.float32(rng.normal(info.kind == "scale", 0.1, info.shape)))
        for info in tensor_infos(read_architecture(fields))
    )
    write_checkpoint(folder, tensors, files={"config.json": json.dumps(fields).encode()})
    return folder


def compare(folder: Path | None, dtype: Any, count: int) -> str:
    """Judges the kernels, and XLA in bfloat16, by XLA in float32. Raises if they are worse."""
    with tempfile.TemporaryDirectory() as spare, gpu_jobs.card(alone=False):
        source = (folder, None) if folder else (write_tiny(Path(spare, "tiny")), "int4")
        ours = jquant.load_model(*source, dtype, implementation="pallas")
        xla = jquant.load_model(*source, jnp.bfloat16, implementation="xla")
        exact = jquant.load_model(*source, jnp.float32, precision="exact", implementation="xla")
        has_text = (source[0] / "tokenizer.json").exists()
        prompt = ours._tokenizer.encode(_PROMPT, chat=False) if has_text else [1, 2, 3]
        new, theirs = (lm.generate_ids([prompt], count)[0] for lm in (ours, xla))
        ids = np.concatenate([prompt, new])[None]
        *logits, want = (np.float64(lm.logits(ids))[0] for lm in (ours, xla, exact))
    error, allowed = (np.sqrt(np.mean((each - want) ** 2)) for each in logits)
    # Where two tokens are within rounding of each other, either may win.
    scores = want[len(prompt) - 1 : -1]
    shortfall = np.max(scores.max(-1) - scores[np.arange(count), new])
    same = np.cumprod(new == theirs).sum()
    found = (
        f"logits off by {error:.3f} (XLA's by {allowed:.3f}); the first {same} of {count} tokens "
        f"are XLA's, and none is more than {shortfall:.3f} below float32's best"
    )
    if not (error <= 2 * allowed and shortfall <= 2 * np.abs(logits[1] - want).max()):
        raise ValueError(found)
    return found + (
        f": {''.join(ours._tokenizer.decode(new.tolist(), prompt))!r}" if has_text else ""
    )


def speed(fields: dict[str, Any], batch: int, rounds: int, summed_bytes: int) -> str:
    """Of a random model at int4, as `generate_ids` runs it."""
    with gpu_jobs.card(alone=False):
        lm = random_models.language_model(fields, "int4", jnp.bfloat16)
        contenders = {"decode": generation.decode(lm, batch, _CONTEXT, rounds + 2)}
        if batch == 1:
            contenders["prefill"] = generation.prefill(lm, batch, 2 * _CONTEXT)
        contenders["decode"]()
    with gpu_jobs.card(alone=True):
        rates, bandwidth = timing.race(contenders, rounds), gpu_timing.bandwidth(summed_bytes)
        try:
            launches = _launches(contenders["decode"], fields["num_hidden_layers"])
        except Exception as error:  # Some machines allow no profiler, and the rates still stand.
            launches = f"no profile ({error!r:.200})"
    read = gpu_timing.nbytes(lm.params) - gpu_timing.nbytes(lm.params["model"]["embed_tokens"])
    limit = batch * bandwidth / read
    prefill = f"; prefill of {2 * _CONTEXT}: {rates['prefill']:.0f}" if batch == 1 else ""
    return (
        f"{rates['decode']:.0f} tokens a second, {rates['decode'] / limit:.0%} of the {limit:.0f} "
        f"that {bandwidth / 1e9:.0f} GB/s allow{prefill}; {launches}"
    )


def _launches(decode: timing.Contender, layers: int) -> str:
    """From a profile. The kernels of a CUDA graph all belong to one call of the host's."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            decode()
        planes = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.pb")))).planes
    calls = collections.defaultdict(list)
    for line in (line for plane in planes for line in plane.lines if "Stream" in line.name):
        for event in line.events:
            calls[dict(event.stats).get("correlation_id")].append(event)
    if not calls:
        return "no kernel in the profile"
    graph = sorted(max(calls.values(), key=len), key=lambda event: event.start_ns)
    starts = [number for number, event in enumerate(graph) if event.name.startswith("attention")]
    if len(starts) != layers:
        return f"a step is not one CUDA graph: the largest has {len(graph)} kernels"
    layer = graph[slice(*starts[layers // 2 - 1 :][:2])]
    times = ", ".join(f"{e.name.split('_mosaic')[0]} {e.duration_ns / 1e3:.1f}" for e in layer)
    span = (graph[-1].end_ns - graph[0].start_ns) / 1e3
    return (
        f"a step is one CUDA graph of {len(graph)} kernels and {span:.0f} us; a layer has "
        f"{len(layer)}, of these us: {times}"
    )
