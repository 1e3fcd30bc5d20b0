"""Why a run ended."""

from enum import StrEnum


class Status(StrEnum):
    """Why a run ended."""

    CONVERGED = "converged"
    COMPLETED = "completed"
    """`tol=None` asked for the whole budget, and it was run; or `train` has finished."""
    STOPPED = "stopped"
    """The `callback` ended it."""
    FAILED = "failed"
    """A player's code raised an exception, a learner's loss turned NaN, or its privacy budget is spent."""
    BUDGET_SPENT = "budget_spent"
    DIVERGED = "diverged"
    STALLED = "stalled"
    INFEASIBLE = "infeasible"
    """No strategies within the players' own sets meet the shared constraints."""
    NOT_BEST_RESPONSE = "not_best_response"
    """The iteration came to rest where a player can still gain: a maximum or a saddle of its loss, say."""
    SAMPLING_NOISE = "sampling_noise"
    """The drawn samples' game is solved, but fresh samples move a best response by more than `tol`."""
    INTERRUPTED = "interrupted"

    @property
    def is_success(self) -> bool:
        """Whether the run did what was asked, which need not be to converge."""
        return self in (Status.CONVERGED, Status.COMPLETED, Status.STOPPED)
