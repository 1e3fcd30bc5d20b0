"""Players vouch for their masking keys to each other, with the keys of their certificates."""

from collections.abc import Mapping, Sequence

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mpfl import hashing
from mpfl.errors import InputError
from mpfl.messages.masks import MaskError, neighbours
from mpfl.runners.grpc.certificates import fingerprint, player_of
from mpfl.runners.grpc.identity import Identity
from mpfl.runners.remote import wire_pb2 as wire
from mpfl.storage.description import named

_ECDSA = ec.ECDSA(hashes.SHA256())


class Peers:
    """Signs one player's masking keys, and verifies its neighbours'.

    Args:
        identity: The player's credentials.
        names: All players', in the roster's order.
        pinned: The fingerprints of their keys, if the player holds those. Otherwise it trusts the authority.
        terms: What they must all have agreed to.
    """

    def __init__(self, identity: Identity, names: Sequence[str], pinned: Mapping[str, str], terms: str) -> None:
        self._identity, self._names, self._pinned, self._terms = identity, names, pinned, hashing.digest(terms)
        self._neighbours = neighbours(names.index(identity.name), len(names))
        self.fingerprints: dict[str, str] = {}
        """Of the neighbours' keys that were last accepted."""
        if pinned and (absent := [name for name in names if name not in pinned and name != identity.name]):
            raise InputError(f"keys has no fingerprint for {named(absent)}. Pin every player's key, or none")
        if pinned.get(identity.name, own := fingerprint(identity.key.public_key())) != own:
            raise InputError(f"keys pins another key for {identity.name!r} than its own, which is {own}")

    def vouch(self, key: bytes) -> wire.Peer:
        identity = self._identity
        signature = identity.key.sign(self._statement(identity.name, key), _ECDSA)
        certificate = identity.certificate.public_bytes(serialization.Encoding.DER)
        return wire.Peer(key=key, signature=signature, certificate=certificate)

    def accept(self, peers: Sequence[wire.Peer], places: Sequence[int] | None = None) -> dict[int, bytes]:
        """Each neighbour's masking key, by its place in the roster. `places` are theirs, if not all are present."""
        places = self._neighbours if places is None else places
        if len(peers) != len(places):
            raise MaskError(f"it was sent the keys of {len(peers)} neighbours, and not of {len(places)}")
        for place, peer in zip(places, peers, strict=True):
            self._verify(self._names[place], peer)
        return {place: peer.key for place, peer in zip(places, peers, strict=True)}

    def _verify(self, name: str, peer: wire.Peer) -> None:
        try:
            certificate = x509.load_der_x509_certificate(peer.certificate)
            certificate.verify_directly_issued_by(self._identity.authority)
            key = certificate.public_key()
            if player_of(certificate) != name or not isinstance(key, ec.EllipticCurvePublicKey):
                raise InvalidSignature
            key.verify(peer.signature, self._statement(name, peer.key), _ECDSA)
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
            raise MaskError(f"the masking key of {name!r} was swapped: that player has not signed it") from None
        self.fingerprints[name] = found = fingerprint(key)
        if self._pinned and found != self._pinned[name]:
            raise MaskError(f"the key of {name!r} was swapped: it is {found}, and {self._pinned[name]} is pinned")

    def _statement(self, name: str, key: bytes) -> bytes:
        return b"mpfl masking key" + self._terms + hashing.digest(name) + key
