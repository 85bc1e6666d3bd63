"""Pairwise masks that cancel in a sum: Bonawitz et al. (2017), for a few named sites and with no recovery."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedekd_app.errors import RefusedError

_KEY_BYTES = 32
_SIGNATURE = ec.ECDSA(hashes.SHA256())


@dataclass(frozen=True)
class Masking:
    """One site's part in one sum. An offer is its fresh X25519 key and its signature of that, in base64."""

    name: str
    #: What the sum is of: the experiment, the plan and the round.
    purpose: str
    secret: X25519PrivateKey
    #: A hash of what the site was sent. An offer may be made before that is known.
    broadcast: str = ""

    def offer(self, identity: ec.EllipticCurvePrivateKey) -> str:
        public = self.secret.public_key().public_bytes_raw()
        return base64.b64encode(public + identity.sign(self._signed(self.name, public), _SIGNATURE)).decode()

    def keys_of(self, cohort: Mapping[str, str], peers: Mapping[str, ec.EllipticCurvePublicKey]) -> dict[str, bytes]:
        """Without these checks, a coordinator could invent the peers whose masks hide this site."""
        keys = {}
        for name, offer in sorted(cohort.items()):
            try:
                raw = base64.b64decode(offer)
                keys[name] = raw[:_KEY_BYTES]
                peers[name].verify(raw[_KEY_BYTES:], self._signed(name, keys[name]), _SIGNATURE)
            except (KeyError, ValueError, InvalidSignature):
                raise RefusedError("peers", f"no pinned key vouches for the offer of {name!r} in this round") from None
        if keys.get(self.name) != self.secret.public_key().public_bytes_raw():
            raise RefusedError("peers", "the cohort lacks this site's own offer")
        return keys

    def masked(self, words: np.ndarray, keys: Mapping[str, bytes]) -> np.ndarray:
        """Sites that were told of different cohorts, or were sent different weights, cancel nothing."""
        cohort = {name: key.hex() for name, key in sorted(keys.items())}
        about = json.dumps(["fedekd mask", self.purpose, self.broadcast, cohort])
        words, zeros = words.copy(), bytes(words.nbytes)
        for name in keys.keys() - {self.name}:
            shared = self.secret.exchange(X25519PublicKey.from_public_bytes(keys[name]))
            key = HKDF(hashes.SHA256(), _KEY_BYTES, None, about.encode()).derive(shared)
            stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(zeros)
            (np.add if self.name < name else np.subtract)(words, np.frombuffer(stream, "<u8"), out=words)
        return words

    def _signed(self, name: str, public: bytes) -> bytes:
        return json.dumps(["fedekd offer", self.purpose, name, public.hex()]).encode()
