"""The words, masks and keys of a secure sum, against answers that are worked out here."""

import base64
import hmac
import struct

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from fedekd_app.errors import DivergedError, RefusedError
from fedekd_app.privacy import fixedpoint
from fedekd_app.privacy.masks import Masking
from fedekd_app.privacy.peers import HEADING, Keyring, listing, public_text

NAMES = ["a", "b", "c", "d"]
# RFC 7748, section 6.1: two X25519 secrets, their public keys, and the secret that they share.
SECRETS = {
    "a": "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a",
    "b": "5dab087e624a8a4b79e17f8b83800ee66f3bb1292618b6fd1c2f8b27ff88e0eb",
}
PUBLIC = {
    "a": "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a",
    "b": "de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f",
}
SHARED = "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"


def hkdf(secret, about):
    """RFC 5869, with SHA-256 and no salt."""
    return hmac.digest(hmac.digest(bytes(32), secret, "sha256"), about + b"\x01", "sha256")


def chacha20(key, block):
    """RFC 8439, with a nonce of zeros."""
    x = (start := [*struct.unpack("<12I", b"expand 32-byte k" + key), block, 0, 0, 0]).copy()
    columns, diagonals = ([[4 * row + (i + slant * row) % 4 for row in range(4)] for i in range(4)] for slant in (0, 1))
    for a, b, c, d in (columns + diagonals) * 10:
        for p, q, r, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            x[p] = (x[p] + x[q]) % 2**32
            x[r] = ((x[r] ^ x[p]) << bits | (x[r] ^ x[p]) >> 32 - bits) % 2**32
    return struct.pack("<16I", *((now + first) % 2**32 for now, first in zip(x, start, strict=True)))


def known(name, purpose):
    return Masking(name, purpose, X25519PrivateKey.from_private_bytes(bytes.fromhex(SECRETS[name])), "weights")


def test_the_references_give_their_rfcs_answers():
    assert hkdf(b"\x0b" * 22, b"").hex().startswith("8da4e775a563c18f715f802a063c5a31")
    assert chacha20(bytes(32), 0).hex().startswith("76b8e0ada0f13d90405d6ae55386bd28")


@pytest.mark.parametrize("purpose", ["round 1", "round 2"])
def test_a_mask_is_chacha20_under_the_pairs_secret_the_purpose_the_broadcast_and_the_cohort(purpose):
    about = f'["fedekd mask", "{purpose}", "weights", {{"a": "{PUBLIC["a"]}", "b": "{PUBLIC["b"]}"}}]'
    key = hkdf(bytes.fromhex(SHARED), about.encode())
    mask, words = np.frombuffer(chacha20(key, 0) + chacha20(key, 1), "<u8"), np.arange(16, dtype=np.uint64)
    keys = {name: bytes.fromhex(PUBLIC[name]) for name in "ba"}
    assert known("a", purpose).masked(words, keys).tolist() == (words + mask).tolist()
    assert known("b", purpose).masked(words, keys).tolist() == (words - mask).tolist()
    assert words.tolist() == list(range(16))


def test_masks_from_two_cohorts_do_not_cancel_pair_by_pair():
    """Were a pair's mask the same in every cohort, a's masks with b and with c would add up to its mask with both."""
    keys = {name: bytes.fromhex(key) for name, key in PUBLIC.items()} | {"c": bytes(range(32))}
    both, with_b, with_c = (
        known("a", "round 1").masked(np.zeros(8, np.uint64), {name: keys[name] for name in cohort})
        for cohort in ("abc", "ab", "ac")
    )
    assert (both != with_b + with_c).all()


def test_an_offer_is_the_public_key_signed_with_the_purpose_and_the_name():
    identity = Keyring.simulated("a", NAMES).own
    raw = base64.b64decode(known("a", "round 1").offer(identity))
    signed = f'["fedekd offer", "round 1", "a", "{PUBLIC["a"]}"]'.encode()
    identity.public_key().verify(raw[32:], signed, ec.ECDSA(hashes.SHA256()))
    assert raw[:32].hex() == PUBLIC["a"]


def test_words_are_a_values_digits_in_the_order_of_the_keys():
    """Among seven sites a word has 60 bits."""
    tensors = {"y": torch.tensor([-1.5, 2.0**-32]), "x": torch.tensor([2.0**29 + 0.5], dtype=torch.float64)}
    words = fixedpoint.encode(tensors, 7)
    assert words.view(np.int64).tolist() == [2, 2**31, 0, -3 * 2**31, 1] and fixedpoint.length(tensors) == 5
    decoded = fixedpoint.decode(words, tensors, 7)
    assert list(decoded) == ["y", "x"] and all(torch.equal(decoded[key], tensors[key].double()) for key in tensors)
    tiny = fixedpoint.encode({"x": torch.tensor([2.0**-42 + 2.0**-92], dtype=torch.float64)}, 7)
    assert tiny.tolist() == [0, 0, 2**50 + 1]
    assert [fixedpoint.relative(300, mean) for mean in (0, 127.9, 128, 255)] == [300, 300 / 64, 300 / 128, 300 / 128]


@pytest.mark.parametrize("sites", [3, 7, 8, 4095])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_values_of_every_site_do_not_wrap_around(sites, sign):
    part = {"x": torch.tensor([sign * (2.0**28 - 16)]), "y": torch.tensor([sign * (2.0**88 - 2.0**35)], dtype=float)}
    total = fixedpoint.decode(fixedpoint.total([fixedpoint.encode(part, sites)] * sites), part, sites)
    assert [float(total[key] / part[key]) for key in part] == pytest.approx([sites, sites], rel=1e-14)


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=9), st.integers(1, 200))
def test_fixed_point_words_add_up_as_the_numbers_do(values, weight):
    like, sites = {"single": torch.zeros(()), "double": torch.zeros(1, dtype=torch.float64)}, len(values)
    parts = [{"single": torch.tensor(x), "double": torch.tensor([x * 1e9], dtype=torch.float64)} for x in values]
    total = fixedpoint.decode(fixedpoint.total(fixedpoint.encode(part, sites, weight) for part in parts), like, sites)
    size = weight * sum(map(abs, values))
    assert abs(total["single"] - weight * sum(values)) <= 1e-15 * size + sites * 2.0**-32
    assert abs(total["double"] - weight * sum(values) * 1e9) <= 1e-6 * size + 1e-25


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 2.0**28])
def test_a_value_that_would_wrap_around_is_an_error(value):
    with pytest.raises(DivergedError, match="too large for a secure sum"):
        fixedpoint.encode({"w": torch.tensor([value])}, 3)


def cohort_of(names, purpose="round 1"):
    parts = {name: Masking(name, purpose, X25519PrivateKey.generate()) for name in names}
    return parts, {name: part.offer(Keyring.simulated(name, NAMES).own) for name, part in parts.items()}


def test_masks_cancel_only_over_the_whole_cohort_as_every_site_saw_it():
    (parts, offers), peers = cohort_of(NAMES), Keyring.simulated("a", NAMES).peers
    words = np.arange(4000, dtype=np.uint64)
    masked = [part.masked(words, part.keys_of(offers, peers)) for part in parts.values()]
    assert (fixedpoint.total(masked) == 4 * words).all()
    fewer = {name: offers[name] for name in "abc"}
    told_otherwise = [parts["a"].masked(words, parts["a"].keys_of(fewer, peers)), masked[0]]
    for vector in (*masked, fixedpoint.total(masked[1:]), told_otherwise[0] - told_otherwise[1]):
        assert np.unpackbits(vector.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("trick", ["invented", "forged", "replayed", "renamed", "garbled", "without it"])
def test_a_coordinator_cannot_invent_peers(trick):
    (parts, offers), peers = cohort_of("abc"), Keyring.simulated("a", NAMES).peers
    own = ec.generate_private_key(ec.SECP384R1())
    offers |= {
        "invented": {"z": Masking("z", "round 1", X25519PrivateKey.generate()).offer(own)},
        "forged": {"b": Masking("b", "round 1", X25519PrivateKey.generate()).offer(own)},
        "replayed": cohort_of("b", "round 0")[1],
        "renamed": {"d": offers["b"]},
        "garbled": {"b": "?"},
        "without it": cohort_of("a")[1],
    }[trick]
    with pytest.raises(RefusedError, match=r"no pinned key|lacks this site's own") as refused:
        parts["a"].keys_of(offers, peers)
    assert refused.value.code == "peers"


def provision(folder, own, peers):
    kinds = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    (folder / "node.key").write_bytes(own.private_bytes(*kinds))
    (folder / "peers.txt").write_text(peers, "utf-8-sig")


def test_a_keyring_is_read_as_it_was_listed(tmp_path):
    keyring = Keyring.simulated("b", NAMES)
    texts = {name: public_text(keyring.peers[name]) for name in "ba"}
    assert listing(texts) == f"{HEADING}a {texts['a'].decode()}b {texts['b'].decode()}"
    provision(tmp_path, keyring.own, listing(texts) + "\n")
    found = Keyring.provisioned(tmp_path)
    assert found.peers == {name: keyring.peers[name] for name in "ab"} and found.own.public_key() == found.peers["b"]


@pytest.mark.parametrize("fault", ["one key twice", "one name twice", "own kind", "peer's kind", "garbled", "absent"])
def test_a_keyring_that_could_hide_a_stand_in_is_refused(fault, tmp_path):
    keyring, other_kind = Keyring.simulated("a", NAMES), ed25519.Ed25519PrivateKey.generate()
    a, b, other = (public_text(key).decode() for key in (*map(keyring.peers.get, "ab"), other_kind.public_key()))
    second = {"one key twice": f"b {a}", "one name twice": f"a {b}", "peer's kind": f"b {other}", "garbled": "b ?"}
    if fault != "absent":
        provision(tmp_path, other_kind if fault == "own kind" else keyring.own, f"a {a}{second.get(fault, '')}")
    with pytest.raises(RefusedError, match=r"needs node\.key" if fault in ("garbled", "absent") else "once") as refused:
        Keyring.provisioned(tmp_path)
    assert refused.value.code == "peers"
