"""What accuracy is relative to."""

DEFAULT_TOL = 1e-8
_NEGLIGIBLE = 1e-12


def yardstick(size: float, peak: float, at_rest: bool = True) -> float:
    """The length that errors are measured against: the `size` of the joint strategy.

    An equilibrium at zero has no size. It is recognised once x is negligible beside the `peak` size of the run, which
    then serves instead. While the run still makes progress, a peak above 1 does not count, lest a very distant start
    make any answer look like zero. A run `at_rest` that never left zero by more than rounding is measured against 1.
    """
    if at_rest and peak < 1e-14:
        return 1.0
    peak = peak if at_rest else min(peak, 1.0)
    return size if size > _NEGLIGIBLE * peak else peak
