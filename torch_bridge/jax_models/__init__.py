"""Whole models between torch and JAX."""
