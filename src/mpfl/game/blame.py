"""Turning a failure in a user's function into an error that says where."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from mpfl.errors import InputError


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Report a failure inside a user's function as bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, jax.errors.JAXTypeError):
            reason += ". Write it with jax.numpy, not NumPy or math, and with jnp.where in place of `if`, min and max"
        raise InputError(f"{what}: {type(error).__name__}: {reason}") from error


@contextmanager
def naming(player: str) -> Iterator[None]:
    """Say whose bad input it is."""
    try:
        yield
    except InputError as error:
        raise InputError(f"player {player!r}: {error}") from error.__cause__
