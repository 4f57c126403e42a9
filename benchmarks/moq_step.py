"""What MoQ adds to a training step of the transformer in examples/moq.py.

    python benchmarks/moq_step.py

The result is a line of JSON, in milliseconds a step. MoQ should add at most 15%.
"""

import json
import runpy
from pathlib import Path

import jax
import optax

from jquant import training
from jquant.bench import timing

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "moq.py"))
STEPS = 10


def contender(optimizer: optax.GradientTransformation) -> timing.Contender:
    model, rows = EXAMPLE["Transformer"](), EXAMPLE["windows"](EXAMPLE["reference"]())[0]
    step, batch = EXAMPLE["stepper"](model, optimizer), rows[: EXAMPLE["BATCH"]]
    variables = jax.jit(model.init)(jax.random.key(0), batch[:, :-1])
    carried = [variables, optimizer.init(variables)]

    def run() -> float:
        for _ in range(STEPS):
            carried[:] = step(*carried, batch)[:2]
        jax.block_until_ready(carried)
        return STEPS

    return run


def main() -> None:
    adam, with_moq = EXAMPLE["optimizers"](1600)
    costliest = training.moq(
        target_bits=3, groups=8, symmetric=False, rounding="stochastic", change_ratio=0.01
    )
    optimizers = {
        "Adam": adam,
        "MoQ": with_moq,
        "MoQ, stochastic, asymmetric and blended": optax.chain(adam, costliest),
    }
    rates = timing.race({name: contender(each) for name, each in optimizers.items()}, 21)
    times = {name: round(1000 / rate, 2) for name, rate in rates.items()}
    added = f"{rates['Adam'] / rates['MoQ'] - 1:.1%}"
    print(json.dumps({"machine": timing.machine()} | times | {"MoQ adds": added}))


if __name__ == "__main__":
    main()
