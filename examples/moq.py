"""Trains a small transformer on Python's own reference, in float and with MoQ down to 3 bits.

    python examples/moq.py [--text FILE] [--plot FILE] [--quick]

It takes about two minutes on one core. The plot needs matplotlib, the `plot` extra.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import numpy as np
import optax

import jquant
from jquant import training

BITS, BATCH, LENGTH, WIDTH = 3, 16, 64, 64


class Transformer(nn.Module):
    """Predicts each byte from those before it."""

    layers: int = 2

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.Embed(256, WIDTH)(ids) + nn.Embed(LENGTH, WIDTH)(np.arange(ids.shape[1]))
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(2)(nn.RMSNorm()(x), mask=nn.make_causal_mask(ids))
            x += nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(nn.RMSNorm()(x))))
        return nn.Dense(256)(nn.RMSNorm()(x))


def windows(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Rows of bytes to train on, and to judge by: every 20th run of 16 rows."""
    rows = np.frombuffer(text, np.uint8, len(text) - len(text) % (LENGTH + 1))
    rows = rows.reshape(-1, LENGTH + 1).astype(np.int32)
    held = np.arange(len(rows)) // 16 % 20 == 0
    return rows[~held], rows[held]


def reference() -> bytes:
    """Python's reference, less the paragraphs that several of its topics repeat."""
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))).encode()


def loss(model: nn.Module, variables: dict, rows: jax.Array) -> jax.Array:
    logits = model.apply(variables, rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


def optimizers(steps: int) -> tuple[optax.GradientTransformation, optax.GradientTransformation]:
    """Adam; and the same with MoQ, whose width falls from 8 bits to 3 by half of the steps."""
    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 20 + 1, steps))
    period = max(steps // 32, 1)
    moq = training.moq(start_bits=8, target_bits=BITS, period=period, keep_floats=True)
    return adam, optax.chain(adam, moq)


def stepper(model: nn.Module, optimizer: optax.GradientTransformation) -> Callable:
    @jax.jit
    def step(variables: dict, state: optax.OptState, rows: jax.Array) -> tuple:
        value, grads = jax.value_and_grad(loss, 1)(model, variables, rows)
        updates, state = optimizer.update(grads, state, variables)
        return optax.apply_updates(variables, updates), state, value

    return step


def train(model, variables, optimizer, batches):
    """The trained variables, the optimizer's state, and each step's loss and width."""
    step, state, history = stepper(model, optimizer), optimizer.init(variables), []
    for rows in batches:
        variables, state, value = step(variables, state, rows)
        widths = optax.tree.get(state, "bits", {"": 32})
        history.append((float(value), int(next(iter(widths.values())))))
    return variables, state, np.array(history)


def plot(path: str, histories: dict[str, np.ndarray]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    for name, history in histories.items():
        top.plot(history[:, 0], label=name, linewidth=0.7)
    top.set(ylabel="training loss, nats a byte")
    top.legend()
    bottom.step(range(len(history)), histories["MoQ"][:, 1], "C1", where="post")
    bottom.set(xlabel="step", ylabel="width, bits")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a file to train on, of 100 kB or more")
    parser.add_argument("--plot", default="moq.png", help="where the plot goes")
    parser.add_argument("--quick", action="store_true", help="only shows that it runs")
    args = parser.parse_args()
    model, steps = (Transformer(layers=0), 32) if args.quick else (Transformer(), 1600)
    rows, held = windows(args.text.read_bytes() if args.text else reference())
    batches = np.random.default_rng(0).choice(rows, (steps, BATCH))
    start = jax.jit(model.init)(jax.random.key(0), held[:1, :-1])

    adam, with_moq = optimizers(steps)
    floats, _, float_history = train(model, start, adam, batches)
    trained, state, history = train(model, start, with_moq, batches)
    rounded = jax.tree.map_with_path(
        lambda path, w: w if path[-1].key in ("bias", "scale") else training.fake_quantize(w, BITS),
        floats,
    )
    packed = jquant.linen.quantize_model(model, trained, training.moq_grids(state), held[:1, :-1])

    judge = jax.jit(loss, static_argnums=0)
    best, worst, ours = (judge(model, each, held) for each in (floats, rounded, trained))
    print(f"Held-out loss: float {best:.3f}, rounded to {BITS} bits {worst:.3f}, MoQ {ours:.3f}")
    print(f"MoQ recovers {(worst - ours) / (worst - best):.0%} of what rounding loses.")
    print(f"Packed, its loss is {judge(*packed, held):.3f}:")
    print(jquant.summary(packed[1]).splitlines()[-1])
    plot(args.plot, {"float": float_history, "MoQ": history})


if __name__ == "__main__":
    main()
