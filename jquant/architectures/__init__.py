"""One description for each architecture of language model, and what follows from it. No JAX."""
