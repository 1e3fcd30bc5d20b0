"""The errors that users are meant to read. The command prints them without a traceback."""

import site
import traceback
from pathlib import Path


class MpflError(Exception):
    """The base of every error that mpfl raises on purpose."""


class InputError(MpflError, ValueError):
    """A game, file or setting that cannot be used. The message names the player or the place."""


class PlayerFailed(MpflError):
    """A player's own code raised an exception, or returned what cannot be used, during a run.

    What follows a colon in `reason` may quote its data, and does not leave a player of a federation.
    """

    def __init__(self, player: str, reason: str) -> None:
        super().__init__(player, reason)
        self.player, self.reason = player, reason

    @staticmethod
    def by(player: str, what: str, error: Exception) -> "PlayerFailed":
        """For an `error` that `what` raised, with the last line of the user's own code that it passed through."""
        ours = tuple(
            str(each) for each in (Path(__file__).parent, *site.getsitepackages(), Path(traceback.__file__).parent)
        )
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours)]
        where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        detail = str(error).strip().partition("\n")[0]
        return PlayerFailed(player, f"{what} raised {type(error).__name__}: {detail}{where}")

    def __str__(self) -> str:
        return f"player {self.player!r}: {self.reason}"


class NotDifferentiable(MpflError):
    """An equilibrium has no derivative in a parameter. The argument is the reason."""

    def __str__(self) -> str:
        return f"the equilibrium has no derivative here: {self.args[0]}"
