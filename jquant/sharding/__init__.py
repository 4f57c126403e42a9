"""Packed weights over a mesh of devices."""
