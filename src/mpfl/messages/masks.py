"""Pairwise masks: each message alone is uniformly random, and in the sum of all the masks cancel.

Two neighbours agree on a secret by X25519. One adds the stream that AES draws from it, and the other subtracts it.
"""

import hashlib
import hmac
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from mpfl import randomness
from mpfl.errors import MpflError
from mpfl.messages.fixed_point import FixedPoint, Overflow
from mpfl.messages.message import Summed, Values

WORD = np.dtype("<u8")
_FROM_ZERO = modes.CTR(bytes(16))
_BLANK = memoryview(bytes(1 << 17))
"""Streams are drawn in pieces that stay in the processor's cache."""


class MaskError(MpflError):
    """A sum that cannot be masked, or whose masks do not cancel."""


def neighbours(player: int, players: int) -> list[int]:
    """The 2·⌈log₂ n⌉ players on either side in the roster, taken as a ring. Up to 21 players, that is everyone."""
    reach = 2 * math.ceil(math.log2(players))
    return sorted({(player + offset) % players for offset in range(-reach, reach + 1)} - {player})


class Masks:
    """One player's masks, from a key that lives in memory only and serves for one agreement.

    Each mask is drawn from a hash of all that the player has been told and asked since then. So none is ever drawn
    twice, and masks cancel only among players who were told the same.
    """

    def __init__(self) -> None:
        self._key: X25519PrivateKey | None = X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()
        self._secrets: list[tuple[bytes, np.ufunc]] | None = None
        self._transcript = hashlib.sha256()

    def agree(self, player: int, keys: Mapping[int, bytes]) -> None:
        """Take each neighbour's public key, by its place in the roster."""
        if (own := self._key) is None:
            raise MaskError("the neighbours' keys were sent twice")
        self._key = None
        secrets: list[tuple[bytes, np.ufunc]] = []
        for neighbour, key in keys.items():
            pair = b"".join(sorted([key, self.public_key]))
            try:
                shared = own.exchange(X25519PublicKey.from_public_bytes(key))
            except ValueError:
                raise MaskError("a neighbour's key is not one of X25519") from None
            secret = HKDF(hashes.SHA256(), 32, None, b"mpfl masks" + pair).derive(shared)
            secrets.append((secret, np.add if player < neighbour else np.subtract))
        self._secrets = secrets

    def note(self, *common: bytes) -> None:
        """Take in something that all players must have been told alike."""
        for each in common:
            self._transcript.update(len(each).to_bytes(8))
            self._transcript.update(each)

    def cover(self, words: np.ndarray) -> bytes:
        """The words under the next mask."""
        if self._secrets is None:
            raise MaskError("a message was asked for before the neighbours' keys were sent")
        self.note(b"mask")
        masked, transcript, step = words.astype(WORD), self._transcript.digest(), len(_BLANK) // WORD.itemsize
        pieces = [masked[start : start + step] for start in range(0, len(masked), step)]
        buffer = bytearray(pieces[0].nbytes + 16)
        drawn = np.frombuffer(buffer, WORD)
        for secret, combine in self._secrets:
            stream = Cipher(algorithms.AES(hmac.digest(secret, transcript, "sha256")), _FROM_ZERO).encryptor()
            for piece in pieces:
                stream.update_into(_BLANK[: piece.nbytes], buffer)
                combine(piece, drawn[: len(piece)], out=piece)
        return masked.tobytes()


class Sums:
    """Summed messages as one vector of words.

    Two more words close it: a count of the players whose values overflowed, and a linear checksum, which adds up as
    the rest does. A mask that is missing, altered or out of step leaves a sum that fails it.
    """

    def __init__(self, messages: Mapping[str, Summed]) -> None:
        self._formats = {name: FixedPoint.of(message) for name, message in messages.items()}
        self.words = sum(each.words for each in self._formats.values()) + 2

    def encode(self, values: Values) -> np.ndarray:
        words, start, overflowed = np.empty(self.words, np.int64), 0, False
        for name, form in self._formats.items():
            try:
                words[start : start + form.words], overflows = form.encode(values[name])
            except Overflow as fault:
                raise MaskError(f"the masked sum {name!r} overflows: {fault}. Choose other units") from None
            start, overflowed = start + form.words, overflowed or overflows
        words[-2] = overflowed
        unsigned = words.view(WORD)
        unsigned[-1] = _checksum(unsigned[:-1])
        return unsigned

    def decode(self, payloads: Sequence[bytes]) -> tuple[Values, int]:
        """The sums of all players' messages, and how many players had values so large that they count as infinite."""
        total = np.zeros(self.words, WORD)
        for payload in payloads:
            total += np.frombuffer(payload, WORD)
        if total[-1] != _checksum(total[:-1]):
            raise MaskError(
                "the masks do not cancel, so there is no sum: a player's mask is missing or altered, or its message "
                "is an earlier one. The masks hide whose"
            )
        values, start = {}, 0
        for name, form in self._formats.items():
            values[name], start = form.decode(total[start : start + form.words]), start + form.words
        return values, int(total[-2])


def _checksum(words: np.ndarray) -> np.uint64:
    return words @ _weights(1 << len(words).bit_length())[: len(words)]


@lru_cache(maxsize=4)
def _weights(count: int) -> np.ndarray:
    """Odd, so that no change to a single word is lost modulo 2⁶⁴."""
    return randomness.words(np.zeros(1, np.uint64), (count,))[0] | np.uint64(1)
