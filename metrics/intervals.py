"""Estimates with their confidence intervals. SciPy is imported where it is needed, because it is slow to load."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float

    def percent(self, sign: bool = False) -> str:
        """Format as `87.2 [85.7, 88.6]`, or with `sign`, for differences, as `+2.4 [+1.1, +3.8]`."""
        return Interval(100 * self.estimate, 100 * self.low, 100 * self.high).text("+.1f" if sign else ".1f")

    def text(self, style: str = ".2f") -> str:
        return f"{self.estimate:{style}} [{self.low:{style}}, {self.high:{style}}]"


@dataclass(frozen=True)
class PairedDifference:
    """A candidate's accuracy less a baseline's, on the same problems."""

    difference: Interval
    rescued: int  # Wrong under the baseline, right under the candidate.
    broken: int
    count: int
    p_value: float  # McNemar's exact test, two-sided.


def proportion(successes: float, count: int, confidence: float = 0.95) -> Interval:
    """Return Wilson's score interval, which keeps its coverage near 0 and 1. Without trials it is [0, 1].

    Under partial credit the interval is conservative, since the variance is below that of Bernoulli trials.
    """
    if not 0 <= successes <= count:
        raise ValueError(f"successes must be from 0 to the count {count}, not {successes}.")
    if not count:
        return Interval(0.0, 0.0, 1.0)
    z = _normal_quantile(confidence)
    centre = (successes + z * z / 2) / (count + z * z)
    reach = z * math.sqrt(successes * (count - successes) / count + z * z / 4) / (count + z * z)
    return Interval(
        successes / count, centre - reach if successes else 0.0, centre + reach if successes < count else 1.0
    )


def paired_difference(
    baseline: Sequence[bool], candidate: Sequence[bool], confidence: float = 0.95
) -> PairedDifference:
    """Return Tango's score interval, which keeps its coverage when few answers differ."""
    from scipy.optimize import brentq

    count = _pair_count(baseline, candidate, least=1)
    rescued = sum(bool(new) and not old for old, new in zip(baseline, candidate, strict=True))
    broken = sum(bool(old) and not new for old, new in zip(baseline, candidate, strict=True))
    estimate = (rescued - broken) / count

    def excess(difference: float, z: float) -> float:
        # `share` is the likeliest share of broken answers, if the true difference were this one.
        linear = (2 * count - rescued + broken) * difference - rescued - broken
        constant = -broken * difference * (1 - difference)
        share = (math.sqrt(max(linear**2 - 8 * count * constant, 0)) - linear) / (4 * count)
        variance = count * (2 * share + difference * (1 - difference))
        return rescued - broken - count * difference - z * math.sqrt(max(variance, 0))

    z, nudge = _normal_quantile(confidence), 1e-12
    low = brentq(excess, -1, estimate - nudge, args=(z,)) if broken < count else -1.0
    high = brentq(excess, estimate + nudge, 1, args=(-z,)) if rescued < count else 1.0
    p_value = _sign_test(rescued, broken)
    return PairedDifference(Interval(estimate, float(low), float(high)), rescued, broken, count, p_value)


def paired_mean_difference(
    baseline: Sequence[float], candidate: Sequence[float], confidence: float = 0.95
) -> PairedDifference:
    """Compare scores from 0 to 1, with Student's interval and a sign test on the problems that rose and fell."""

    count = _pair_count(baseline, candidate, least=1)
    changes = [new - old for old, new in zip(baseline, candidate, strict=True)]
    rose, fell = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    found = mean(changes, confidence) if count > 1 else Interval(changes[0], -1.0, 1.0)
    difference = Interval(found.estimate, max(found.low, -1.0), min(found.high, 1.0))
    return PairedDifference(difference, rose, fell, count, _sign_test(rose, fell))


def _sign_test(rose: int, fell: int) -> float:
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(rose, fell), rose + fell, 0.5))) if rose != fell else 1.0


def mean(values: Sequence[float], confidence: float = 0.95) -> Interval:
    """Return the mean, with Student's interval."""
    from scipy.special import stdtrit

    if len(values) < 2:
        raise ValueError(f"An interval needs at least 2 values, not {len(values)}.")
    centre = statistics.fmean(values)
    reach = float(stdtrit(len(values) - 1, (1 + confidence) / 2)) * statistics.stdev(values) / math.sqrt(len(values))
    return Interval(centre, centre - reach, centre + reach)


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float], confidence: float = 0.95) -> Interval:
    """Return the geometric mean of the pairs' ratios. For alternating timings, drift within a pair cancels."""
    _pair_count(numerators, denominators, least=2)
    if min(*numerators, *denominators) <= 0:
        raise ValueError("A ratio needs values above 0.")
    logs = mean([math.log(top / bottom) for top, bottom in zip(numerators, denominators, strict=True)], confidence)
    return Interval(math.exp(logs.estimate), math.exp(logs.low), math.exp(logs.high))


def percentiles(values: Sequence[float], points: Sequence[float] = (50, 90, 99)) -> dict[str, float]:
    """Return `{"p50": ..., "p90": ..., "p99": ...}`, interpolated linearly. All are 0 for no values."""
    import numpy

    found = numpy.percentile(values, points).tolist() if len(values) else [0.0] * len(points)
    return {f"p{point:g}": value for point, value in zip(points, found, strict=True)}


def _normal_quantile(confidence: float) -> float:
    return statistics.NormalDist().inv_cdf((1 + confidence) / 2)


def _pair_count(first: Sequence[object], second: Sequence[object], least: int) -> int:
    if len(first) != len(second) or len(first) < least:
        raise ValueError(f"Pairs need two lists of one length, at least {least}, not {len(first)} and {len(second)}.")
    return len(first)
