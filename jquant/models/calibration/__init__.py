"""Calibrates a language model on text."""
