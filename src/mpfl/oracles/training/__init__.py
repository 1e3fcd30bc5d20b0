"""Learners' own local training, in JAX or in PyTorch."""
