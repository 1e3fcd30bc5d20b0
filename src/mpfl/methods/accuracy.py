"""What accuracy is relative to."""

DEFAULT_TOL = 1e-8
_NEGLIGIBLE = 1e-12


def yardstick(size: float, peak: float, at_rest: bool = True) -> float:
    """The length that errors are measured against: the `size` of the joint strategy.

    An equilibrium at zero has no size. It is recognised once x is negligible beside the `peak` size of the run, which
    then serves instead, or 1 if the run is `at_rest` without having left zero by more than rounding.
    """
    if at_rest and peak < 1e-14:
        return 1.0
    return size if size > _NEGLIGIBLE * peak else peak
