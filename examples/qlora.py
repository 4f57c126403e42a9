"""Fine-tunes SmolLM2-135M at nf4 on Python's own reference, with QLoRA.

    python examples/qlora.py [--text FILE] [--out FILE] [--quick]

It takes about two minutes on one core.
"""

import argparse
import functools
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jquant
from jquant import training

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, RANK = 128, 8


def windows(text: str, count: int) -> np.ndarray:
    """Rows of tokens, drawn at random from a text whose paragraphs each occur once."""
    text = "\n\n".join(dict.fromkeys(text.split("\n\n")))
    ids = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(text).ids
    rows = np.reshape(ids[: len(ids) // LENGTH * LENGTH], (-1, 1, LENGTH))
    if len(rows) < count:
        raise SystemExit(f"The text has {len(ids)} tokens, but this needs {count * LENGTH}.")
    return np.random.default_rng(0).permutation(rows)[:count]


def megabytes(tree: object) -> float:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--out", default="adapters.safetensors", help="where the adapters go")
    parser.add_argument("--quick", action="store_true", help="one step, on one layer")
    args = parser.parse_args()
    steps, judged, match = (1, 1, "*.1.mlp.down_proj") if args.quick else (40, 12, "*")
    text = args.text.read_text("utf-8") if args.text else "\n\n".join(topics.values())
    held, rows = np.split(windows(text, judged + steps), [judged])

    lm = jquant.load_model(MODEL, "nf4")
    adapters = training.init_adapters(lm.params, jax.random.key(0), RANK, match)
    optimizer = optax.adam(optax.linear_schedule(2e-3, 0, steps))
    state = optimizer.init(adapters)

    def loss(adapters: dict, params: dict, ids: jax.Array) -> jax.Array:
        logits, _ = lm.apply(training.with_adapters(params, adapters), ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    # The frozen weights are an argument: `jit` would copy any that it closed over.
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(adapters: dict, state: optax.OptState, params: dict, ids: jax.Array) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(adapters, params, ids), state)
        return optax.apply_updates(adapters, updates), state

    def held_out(adapters: dict) -> float:
        return np.mean([jax.jit(loss)(adapters, lm.params, ids) for ids in held])

    print(f"Held-out loss before: {held_out(adapters):.3f}", flush=True)
    for ids in rows:
        adapters, state = step(adapters, state, lm.params, ids)
    print(f"Held-out loss after {steps} steps: {held_out(adapters):.3f}")
    jquant.save(args.out, adapters)

    weights = jax.tree.leaves(lm.params, is_leaf=lambda leaf: isinstance(leaf, jquant.QuantArray))
    floats = [jax.ShapeDtypeStruct(weight.shape, np.float32) for weight in weights]
    ours = megabytes((lm.params, adapters, state))
    full = megabytes((floats, jax.eval_shape(optimizer.init, floats)))
    print(f"Weights and optimizer state: {ours:.0f} MB, {ours / full:.1%} of full fine-tuning's.")


if __name__ == "__main__":
    main()
