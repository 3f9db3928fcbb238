"""Every random choice has its own seed, derived from what it is for, so none needs saving."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")
