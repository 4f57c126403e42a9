"""Perplexity and KL divergence from the float32 model, with no calibration.

    python benchmarks/accuracy.py TEXT_FILE [SCHEME ...]

The text is tokenized whole and cut into windows. Only the blocks' linear layers are quantized,
unless --whole is given.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from jquant.textfiles import read_text


@jax.jit
def score(logits: jax.Array, reference: jax.Array, ids: jax.Array) -> jax.Array:
    """The mean loss on the next token, and the mean divergence from the reference."""
    ours, theirs = jax.nn.log_softmax(logits[0]), jax.nn.log_softmax(reference[0])
    loss = -jnp.take_along_axis(ours[:-1], ids[0, 1:, None], axis=1).mean()
    return jnp.stack([loss, (jnp.exp(theirs) * (theirs - ours)).sum(-1).mean()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("schemes", nargs="*", default=["int8", "int4", "nf4"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--whole", action="store_true", help="quantize the embeddings and head too")
    args = parser.parse_args()

    model = jquant.load_model(args.model, dtype=jnp.float32)
    ids = model._text._tokenizer.encode(read_text(args.text), add_special_tokens=False).ids
    windows = np.array(ids[: args.windows * 512]).reshape(args.windows, 1, 512)
    references = [model.logits(window) for window in windows]

    def measure(logits: list[jax.Array]) -> tuple[float, float]:
        loss, divergence = np.mean(list(map(score, logits, references, windows)), axis=0)
        return np.exp(loss), divergence

    baseline = measure(references)[0]
    print(f"float32: perplexity {baseline:.2f}")
    for scheme in args.schemes:
        blocks = {"rules": [{"match": "*.[0-9]*.*", "scheme": scheme}]}
        params = jquant.load_model(args.model, scheme if args.whole else blocks, jnp.float32).params
        for precision in "exact", "fast":
            model = jquant.load_model(args.model, dtype=jnp.float32, precision=precision)
            perplexity, divergence = measure([model.apply(params, ids)[0] for ids in windows])
            change = perplexity / baseline - 1
            print(f"{scheme:14} {precision:5}  perplexity {change:+.2%}  KL {divergence:.4f}")


if __name__ == "__main__":
    main()
