import equinox as eqx


class Anderson(eqx.Module):
    memory: int | None = None
