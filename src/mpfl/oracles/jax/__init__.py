"""Losses written in JAX: traced, stacked and compiled."""
