"""Checks on input, messages, and what the system offers. No JAX."""
