"""Randomness that depends only on a key such as (seed, round, id), never on what ran before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*key: object) -> int:
    """Return a 63-bit seed that depends only on the string forms of `key`."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def make_generator(*key: object) -> torch.Generator:
    """Return a private CPU generator. Sample on the CPU and then move, so that all devices get the same values."""
    return torch.Generator().manual_seed(derive_seed(*key))


@contextmanager
def seed_global_rng(*key: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generator, which dropout and initialisers use, and restore it afterwards."""
    seed, device = derive_seed(*key), device or torch.device("cpu")
    with torch.random.fork_rng(devices=[] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
