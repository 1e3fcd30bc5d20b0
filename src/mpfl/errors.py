"""The errors that users are meant to read. The command prints them without a traceback."""


class MpflError(Exception):
    """The base of every error that mpfl raises on purpose."""


class InputError(MpflError, ValueError):
    """A game, file or setting that cannot be used. The message names the player or the place."""


class PlayerFailed(MpflError):
    """A player's own code raised an exception, or returned what cannot be used, during a run."""

    def __init__(self, player: str, reason: str) -> None:
        super().__init__(player, reason)
        self.player, self.reason = player, reason

    def __str__(self) -> str:
        return f"player {self.player!r}: {self.reason}"
