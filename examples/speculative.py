"""Speculative decoding: a small model drafts tokens, and the large one checks them in one step.

The text is exactly the large model's greedy one. Both models must have the same tokenizer.
"""

import argparse
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jquant

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--quant", nargs=2, default=["int8", "int4"], metavar=("MODEL", "DRAFT"))
parser.add_argument("--guesses", type=int, default=3, help="the tokens drafted in each round")
parser.add_argument("--prompt", default="Write a Python function that tells if a number is prime.")
parser.add_argument("--tokens", type=int, default=128)
args = parser.parse_args()
lm, draft = map(jquant.load_model, (args.model, args.draft), args.quant)


@functools.partial(jax.jit, donate_argnames="caches")
def speculate(params: Any, token: jax.Array, caches: Any) -> Any:
    """The large model's choices after `token` and after each guess, and how many of them stand."""

    def guess(state: tuple, _: None) -> tuple:
        logits, cache = draft.apply(params[1], *state)
        return (logits.argmax(-1), cache), state[0][:, 0]

    (_, drafted), ids = jax.lax.scan(guess, (token, caches[1]), length=args.guesses + 1)
    logits, checked = lm.apply(params[0], ids.T, caches[0])
    chosen = logits.argmax(-1)
    count = 1 + jnp.cumprod(chosen[:, :-1] == ids.T[:, 1:], axis=1, dtype=int).sum(1)
    lengths = caches[0].lengths + count  # What follows a wrong guess is rolled back.
    return chosen, count, (checked.truncate(lengths), drafted.truncate(lengths))


def speculated(prompt: list[int]) -> Iterator[list[int]]:
    """The tokens that each round adds."""
    room = len(prompt) + args.tokens + args.guesses
    (logits, cache), (_, drafted) = (
        each.apply(each.params, [prompt], each.init_cache(1, room), output="last")
        for each in (lm, draft)
    )
    new, caches = logits.argmax(-1)[0].tolist(), (cache, drafted)
    while True:
        yield new
        chosen, count, caches = speculate((lm.params, draft.params), jnp.array([new[-1:]]), caches)
        new = chosen.tolist()[0][: count.item()]


def generate(prompt: list[int]) -> tuple[list[int], int]:
    answer: list[int] = []
    for rounds, new in enumerate(speculated(prompt)):
        for token in new:
            answer.append(token)
            if token in lm.stop_ids or len(answer) == args.tokens:
                return answer, rounds
    raise AssertionError


prompt = lm.encode(args.prompt)
for _ in range(2):  # The first turn compiles.
    start = time.perf_counter()
    answer, rounds = generate(prompt)
    middle = time.perf_counter()
    plain = lm.generate_ids([prompt], args.tokens, lm.stop_ids)[0].tolist()
    speedup = (time.perf_counter() - middle) / (middle - start)
print(lm.decode(answer))
print(f"{len(answer)} tokens in {rounds} rounds, at {speedup:.2f}x the speed of plain decoding.")
assert answer == plain
