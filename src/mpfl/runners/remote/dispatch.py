"""JAX's settings for a process that does nothing but take part in rounds."""

import jax


def compute_inline() -> None:
    """Call this before JAX's first computation, and only in a process of our own, since the setting is global.

    Each result is needed at once, so handing the work to another thread gains nothing, and is slow for a small round.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
