"""Intervals and streaming figures, against SciPy, NumPy and simulation."""

import numpy
import pytest
from acdir_server.metrics.intervals import mean, paired_difference, paired_ratio, proportion
from acdir_server.metrics.streaming import BusyTime, Histogram
from acdir_server.metrics.tables import markdown_table
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats


def pairs(rescued, broken, same):
    return [False] * rescued + [True] * (broken + same), [True] * rescued + [False] * broken + [True] * same


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 30), (7, 30), (30, 30), (1041, 1319)])
def test_accuracy_has_wilsons_interval(right, count):
    found, expected = proportion(right, count), stats.binomtest(right, count).proportion_ci(method="wilson")
    assert (found.estimate, found.low, found.high) == pytest.approx((right / count, expected.low, expected.high))


@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 40))
def test_a_paired_difference_counts_both_ways_and_is_symmetric(rescued, broken, same):
    baseline, candidate = pairs(rescued, broken, same + (rescued + broken == 0))
    found, back = paired_difference(baseline, candidate), paired_difference(candidate, baseline).difference
    interval = found.difference
    assert (found.rescued, found.broken) == (rescued, broken)
    assert -1 <= interval.low <= interval.estimate == (rescued - broken) / len(baseline) <= interval.high <= 1
    assert (interval.low, interval.high) == pytest.approx((-back.high, -back.low))
    if rescued + broken:
        assert found.p_value == pytest.approx(stats.binomtest(rescued, rescued + broken).pvalue)
        # At a difference of 0, Tango's statistic is McNemar's.
        assert (interval.low > 0) == ((rescued - broken) / (rescued + broken) ** 0.5 > 1.959964)


@pytest.mark.parametrize(("count", "rescue", "damage"), [(200, 0.06, 0.02), (40, 0.1, 0.0), (1000, 0.1, 0.1)])
def test_the_paired_interval_covers_the_truth(count, rescue, damage):
    draws = numpy.random.default_rng(0).multinomial(count, [rescue, damage, 1 - rescue - damage], 600).tolist()
    intervals = [paired_difference(*pairs(*draw)).difference for draw in draws]
    assert 0.925 <= numpy.mean([each.low <= rescue - damage <= each.high for each in intervals]) <= 0.985


def test_means_and_ratios_have_students_interval():
    values = [3.1, 2.7, 3.6, 2.9]
    assert (mean(values).low, mean(values).high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    ratio = paired_ratio([2 * value for value in values], values)
    assert (ratio.low, ratio.estimate, ratio.high) == pytest.approx((2, 2, 2))


@given(st.lists(st.floats(1e-4, 1e5), min_size=1), st.sampled_from([50, 90, 99]))
def test_streamed_percentiles_are_within_half_a_percent(values, point):
    histogram = Histogram()
    for value in values:
        histogram.add(value)
    expected = numpy.percentile(values, point, method="inverted_cdf")
    assert histogram.percentile(point) == pytest.approx(expected, rel=0.005)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9))))
def test_busy_time_counts_overlaps_once_and_pauses_never(spans):
    busy = BusyTime()
    for start, length in spans:
        busy.add(start, start + length)
    assert busy.seconds == len({second for start, length in spans for second in range(start, start + length)})


def test_a_tables_cells_stay_text():
    table = markdown_table(["name", "n"], [["a|b\n<i>\x1b[0m", 1234.5], ["[x](y)", None]])
    assert table.splitlines()[2:] == [r"| a\|b \<i> [0m | 1,234 |", r"| [x\](y)       |     - |"]
    assert markdown_table(["name"], [["基线"], ["wider"]]).splitlines()[2:] == ["| 基线  |", "| wider |"]
