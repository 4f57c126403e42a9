"""A serving function of your own: a prompt's prefill and its greedy decoding, in one `jax.jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from tokenizers import Tokenizer

import jquant

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
lm, tokenizer = jquant.load_model(NAME, "int4"), Tokenizer.from_pretrained(NAME)


@functools.partial(jax.jit, static_argnames="steps")
def serve(params: Any, ids: jax.Array, steps: int) -> jax.Array:
    def step(state: tuple, _: None) -> tuple:
        logits, cache = state
        token = logits.argmax(-1)
        return lm.apply(params, token, cache=cache), token[:, 0]

    batch, length = ids.shape
    logits, cache = lm.apply(params, ids, cache=lm.init_cache(batch, length + steps))
    return jax.lax.scan(step, (logits[:, -1:], cache), length=steps)[1].T


prompt = "The capital of France is"
new_ids = serve(lm.params, jnp.array([tokenizer.encode(prompt).ids]), steps=12)
print(prompt + tokenizer.decode(new_ids[0].tolist()))
