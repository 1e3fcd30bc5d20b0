"""The errors that users are meant to read. The command prints them without a traceback."""


class MpflError(Exception):
    """The base of every error that mpfl raises on purpose."""


class InputError(MpflError, ValueError):
    """A game, file or setting that cannot be used. The message names the player or the place."""
