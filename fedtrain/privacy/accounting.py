"""Adds up what noisy answers have cost a row, with dp-accounting's privacy loss distributions.

Every answer is a Gaussian mechanism, on all the rows of one part or on Poisson samples of them. A
row is in one part only, so a study's epsilon is the largest of its parts'.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

Purpose = Literal["profile", "training", "evaluation"]
PURPOSES: tuple[Purpose, ...] = ("profile", "training", "evaluation")

# Beyond these a distribution would not fit in memory, so the looser Renyi accountant takes over.
_LEAST_NOISE, _MOST_PRECISION = 0.3, 200
_FINEST_INTERVAL = 2**-13
_RENYI_ORDERS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


class Release(NamedTuple):
    """One noisy answer of a client.

    Attributes:
      rows: the part of the rows that it is about.
      noise_multiplier: the standard deviation of its noise, over the most that one row can move it.
      sampling_rate: the chance that a row is in each of the `steps`.
      delta: the chance that it names a value which only one row has.
    """

    purpose: Purpose
    rows: str
    noise_multiplier: float
    sampling_rate: float = 1.0
    steps: int = 1
    delta: float = 0.0


class _Composition(NamedTuple):
    """All the releases about one row.

    Attributes:
      precision: the sum of one over each squared noise multiplier, for the releases without
        sampling. Together they are exactly one Gaussian mechanism of that precision.
      sampled: the noise multiplier, the sampling rate and the steps of the others.
    """

    precision: float
    sampled: tuple[tuple[float, float, int], ...]
    delta: float

    @classmethod
    def of(cls, releases: Iterable[Release]) -> _Composition:
        precision, delta, steps = 0.0, 0.0, collections.Counter[tuple[float, float]]()
        for release in releases:
            delta += release.delta
            # Under hardly any noise, sampling earns nothing that is worth computing.
            if release.sampling_rate == 1 or release.noise_multiplier < _LEAST_NOISE / 3:
                precision += release.steps / release.noise_multiplier**2
            elif release.steps:
                steps[release.noise_multiplier, release.sampling_rate] += release.steps
        return cls(precision, tuple(sorted((*key, count) for key, count in steps.items())), delta)

    @property
    def rough_precision(self) -> float:
        return self.precision + sum(rough_precision(*each) for each in self.sampled)


def rough_precision(noise_multiplier: float, sampling_rate: float, steps: int) -> float:
    """Returns the precision of the one Gaussian mechanism that is about as private as these steps.

    This is the central limit theorem of Bu et al. (2020). It is no bound, and only a guide.
    """
    precision = noise_multiplier**-2
    return steps * min(precision, sampling_rate**2 * math.expm1(min(precision, 700)))


def epsilon(releases: Iterable[Release], delta: float) -> float:
    """Returns the epsilon of one study's releases. It is infinite if `delta` is used up."""
    return max((_epsilon(((part,),), delta) for part in _parts(releases)), default=0.0)


def total_epsilon(studies: Iterable[Sequence[Release]], delta: float) -> float:
    """Returns the epsilon of several studies, in each of which a row may be in any part."""
    given = [releases for releases in studies if releases]
    if len(given) < 2:
        return epsilon(given[0] if given else (), delta)
    return _epsilon(tuple(map(_parts, given)), delta)


def _parts(releases: Iterable[Release]) -> tuple[_Composition, ...]:
    by_part = collections.defaultdict(list)
    for release in releases:
        by_part[release.rows].append(release)
    return tuple(sorted(map(_Composition.of, by_part.values())))


@functools.lru_cache(4096)
def _epsilon(studies: tuple[tuple[_Composition, ...], ...], delta: float) -> float:
    delta -= sum(max(part.delta for part in parts) for parts in studies)
    precision = sum(max(part.rough_precision for part in parts) for parts in studies)
    noises = [noise for parts in studies for part in parts for noise, *_ in part.sampled]
    if not precision or delta <= 0:
        return math.inf if precision else 0.0
    if precision > _MOST_PRECISION or min(noises, default=math.inf) < _LEAST_NOISE:
        return _renyi_epsilon(studies, delta)
    # The losses are rounded up to multiples of this, which adds about a thousandth to epsilon.
    interval = max(_FINEST_INTERVAL, 2.0 ** math.floor(math.log2(1e-3 * math.sqrt(precision))))
    each = (_worst_of(parts, interval) for parts in studies)
    return float(functools.reduce(lambda a, b: a.compose(b), each).get_epsilon_for_delta(delta))


@functools.lru_cache(32)
def _step(noise: float, sampling_rate: float, interval: float) -> PrivacyLossDistribution:
    from dp_accounting.pld import privacy_loss_distribution  # It is slow to import.

    return privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=sampling_rate, value_discretization_interval=interval
    )


def _distribution(part: _Composition, interval: float) -> PrivacyLossDistribution:
    each = [_step(noise, rate, interval).self_compose(steps) for noise, rate, steps in part.sampled]
    if part.precision:
        each.append(_step(part.precision**-0.5, 1.0, interval))
    return functools.reduce(lambda a, b: a.compose(b), each)


@functools.lru_cache(64)
def _worst_of(parts: tuple[_Composition, ...], interval: float) -> PrivacyLossDistribution:
    """Returns a distribution whose delta at every epsilon is the largest among the parts'.

    It is built by connecting the dots of that curve (Doroshenko et al., 2022).
    """
    from dp_accounting.pld import pld_pmf, privacy_loss_distribution

    each = [_distribution(part, interval) for part in parts if part.rough_precision]
    if len(each) < 2:
        return each[0] if each else privacy_loss_distribution.identity(interval)
    reach = math.ceil(max(one.get_epsilon_for_delta(1e-12) for one in each) / interval) + 1
    epsilons = np.arange(-reach, reach + 1) * interval
    deltas = np.max([one.get_delta_for_epsilon(epsilons) for one in each], axis=0)
    deltas = np.maximum.accumulate(deltas[::-1])[::-1].clip(0, 1)  # This mends rounding errors.
    return privacy_loss_distribution.PrivacyLossDistribution(
        pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(interval, -reach, reach, deltas)
    )


def _renyi_epsilon(studies: tuple[tuple[_Composition, ...], ...], delta: float) -> float:
    import dp_accounting

    def divergences(part: _Composition) -> np.ndarray:
        accountant = dp_accounting.rdp.RdpAccountant(_RENYI_ORDERS)
        for noise, rate, steps in part.sampled:
            step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
            accountant.compose(step, steps)
        return accountant.rdp + np.array(_RENYI_ORDERS) * part.precision / 2

    total = sum(np.max([divergences(part) for part in parts], axis=0) for parts in studies)
    return float(dp_accounting.rdp.compute_epsilon(_RENYI_ORDERS, total, delta)[0])
