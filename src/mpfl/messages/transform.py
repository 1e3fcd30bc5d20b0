"""What happens to a value before it leaves its player."""

from abc import ABC, abstractmethod

import numpy as np


class Transform(ABC):
    """Subclass this, as a dataclass of its settings with the method `apply`, to change what players send.

    A method's transforms run in order, where the player runs, on every value that it sends: in the opening exchange,
    the rounds, the check and the final report. The compressor and a federation's masks come after them.
    """

    @abstractmethod
    def apply(self, name: str, value: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """What to send in place of one player's `value`, in the same shape.

        Args:
            name: The message's name, such as `"increment"`.
            value: What the player would send.
            random: A generator of its own for this player, round and message, from the player's private seed.
        """
