"""Prometheus metrics. Each server has a registry of its own."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from acdir_server.engine.service import Service
from acdir_server.jobs import Result
from acdir_server.utils.stats_file import StatsFile

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_SECONDS = (0.0005, 0.001, 0.0025, 0.005, *_SECONDS[:8])
# Each entry: a stats row key, the counter that sums the key, and the counter's help text.
_SUMS = (
    ("prompt_tokens", "acdir_prompt_tokens", "Prompt tokens, once for each choice."),
    ("completion_tokens", "acdir_completion_tokens", "Tokens in replies."),
    ("forward_passes", "acdir_sequence_passes", "Passes, once for each sequence in them."),
    ("remask_count", "acdir_remasks", "Tokens masked again."),
    ("effective_change_count", "acdir_changed_tokens", "Remasked tokens that came back different."),
)


class Metrics(Collector):
    def __init__(self, service: Service, stats: StatsFile | None) -> None:
        self.registry = registry = CollectorRegistry()
        self._service = service
        self._stats = stats
        self.responses = Counter("acdir_http_responses", "HTTP responses.", ["route", "status"], registry=registry)
        self._choices = Counter("acdir_choices", "Choices that have ended.", ["status"], registry=registry)
        self._sums = {key: Counter(name, text, registry=registry) for key, name, text in _SUMS}
        self._times = {
            "elapsed_s": Histogram("acdir_choice_seconds", "From arrival to end.", buckets=_SECONDS, registry=registry),
            "queue_s": Histogram("acdir_queue_seconds", "The wait for a slot.", buckets=_SECONDS, registry=registry),
        }
        self._first_token = Histogram(
            "acdir_time_to_first_token_seconds", "From arrival to the first text.", buckets=_SECONDS, registry=registry
        )
        self._per_token = Histogram(
            "acdir_request_time_per_output_token_seconds",
            "A choice's time after its first text, over its tokens after the first.",
            buckets=_TOKEN_SECONDS,
            registry=registry,
        )
        for status in ("ok", "cancelled", "failed"):
            self._choices.labels(status)
        ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, result: Result) -> None:
        self._choices.labels(result.status).inc()
        for key, counter in self._sums.items():
            counter.inc(result.stats[key])
        for key, histogram in self._times.items():
            histogram.observe(result.stats[key])
        if (first_token_s := result.stats["first_token_s"]) is not None:
            self._first_token.observe(first_token_s)
            if result.status == "ok" and (later_tokens := result.stats["completion_tokens"] - 1) > 0:
                self._per_token.observe((result.stats["elapsed_s"] - first_token_s) / later_tokens)

    def collect(self) -> Iterator[Metric]:
        load = self._service.load()
        yield GaugeMetricFamily("acdir_waiting_sequences", "Sequences that wait for a slot.", load.waiting)
        yield GaugeMetricFamily("acdir_running_sequences", "Sequences being decoded.", load.running)
        yield GaugeMetricFamily("acdir_cache_tokens_used", "Cache rows in use.", load.cache_tokens_used)
        yield GaugeMetricFamily("acdir_cache_tokens", "Cache rows in all.", load.cache_tokens)
        yield GaugeMetricFamily("acdir_peak_memory_bytes", "The device's peak memory.", load.peak_memory_bytes)
        yield CounterMetricFamily("acdir_passes", "Passes of the engine.", load.passes)
        yield CounterMetricFamily("acdir_graph_passes", "Passes under a CUDA graph.", load.graph_passes)
        if self._stats:
            queue = self._stats.queue
            yield GaugeMetricFamily("acdir_stats_rows_waiting", "Stats rows not yet in the file.", len(queue))
            yield CounterMetricFamily("acdir_stats_rows_lost", "Stats rows that were dropped.", queue.dropped)
