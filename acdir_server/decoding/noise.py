"""Noise that depends on the seed, the pass and the position only, so the batch cannot change it."""

from collections.abc import Iterable
from enum import IntEnum, auto

import numpy as np

from acdir_server.decoding.algorithms.base import DecodingAlgorithm


class Use(IntEnum):
    """Selects an independent noise stream."""

    TOKEN = auto()
    UNMASK_ORDER = auto()
    REMASK_SET = auto()
    REMASK_HEADS = auto()
    RULE = auto()
    POSTPONE = auto()
    RETRY = auto()
    RENOISE = 8  # DiffusionGemma's golden outputs depend on this number.


def _mix(bits: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def pass_keys(sequences: Iterable[DecodingAlgorithm]) -> np.ndarray:
    """Return the noise key of each sequence's next pass."""
    return step_keys([(each.settings.seed, each.passes) for each in sequences])


def step_keys(steps: Iterable[tuple[int | None, int]]) -> np.ndarray:
    """Return the noise key of each pair of a seed and a step's number."""
    seeds, numbers = np.array([((seed or 0) % 2**64, number) for seed, number in steps], np.uint64).T
    return _mix(_mix(seeds) ^ numbers)


def noise_bits(keys: np.ndarray, positions: np.ndarray, use: Use) -> np.ndarray:
    """Return 32 random bits, as int32, for each pair of pass key and position."""
    return _mix(keys ^ (positions.astype(np.uint64) | np.uint64(use << 32))).astype(np.int32)


def uniform(keys: np.ndarray, positions: np.ndarray, use: Use) -> np.ndarray:
    """Return float32 noise strictly between 0 and 1."""
    return (((noise_bits(keys, positions, use) & (2**23 - 1)) + 0.5) / 2**23).astype(np.float32)


def gumbel(uniform_noise: np.ndarray) -> np.ndarray:
    return -np.log(-np.log(uniform_noise))
