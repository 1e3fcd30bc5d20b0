"""What accuracy is relative to."""

DEFAULT_TOL = 1e-8
_NEGLIGIBLE = 1e-12


def yardstick(size: float, peak: float, at_rest: bool = True) -> float:
    """The length that errors are measured against: the `size` of the joint strategy.

    An equilibrium at zero has no size. It is recognised once x is negligible beside the `peak` size of the run, which
    then serves instead. A peak counts only up to 1, or up to 1e6 for a run `at_rest`, lest a distant start or
    excursion make any point look like zero. A run at rest that never left zero but by rounding is measured against 1.
    """
    if at_rest and peak < 1e-14:
        return 1.0
    if size > _NEGLIGIBLE * min(peak, 1e6 if at_rest else 1.0):
        return size
    return min(peak, max(1.0, size / DEFAULT_TOL))
