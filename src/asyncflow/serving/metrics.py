"""Prometheus metrics. Labels name only models that exist, so clients can't multiply them."""

from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import prometheus_client as prometheus
from prometheus_client.metrics_core import Metric
from prometheus_client.multiprocess import MultiProcessCollector

from asyncflow.serving.refusals import Code

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2, 5)]
_ROWS = [2**power for power in range(13)]
_BY_KERNEL = {"asyncflow_kernel_failures_total": "failures", "asyncflow_recoveries_total": "defaults"}
_TF_NAMES = {
    "asyncflow_requests": ":tensorflow:serving:request_count",
    "asyncflow_request_seconds": ":tensorflow:serving:request_latency",
    "asyncflow_batch_seconds": ":tensorflow:serving:runtime_latency",
}


class Metrics:
    def __init__(self) -> None:
        registry = prometheus.CollectorRegistry()
        self._process = prometheus.ProcessCollector(registry=None)
        self._source: Any = registry
        self._counts: dict[tuple[str, str, Code], tuple[Any, Any]] = {}

        def declare(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            return kind(f"asyncflow_{name}", text, ["model", *labels], registry=registry, **options)

        counter, gauge, histogram = prometheus.Counter, prometheus.Gauge, prometheus.Histogram
        self._requests = declare(counter, "requests", "Inference requests.", "protocol", "code")
        self._seconds = declare(histogram, "request_seconds", "Time to answer a request.", buckets=_SECONDS)
        self.batch_rows = declare(histogram, "batch_rows", "Rows in a call of the model.", buckets=_ROWS)
        self.batch_seconds = declare(histogram, "batch_seconds", "Time of a call.", buckets=_SECONDS)
        self.queued_rows = declare(gauge, "queued_rows", "Rows left waiting.", multiprocess_mode="livesum")
        self.reruns = declare(counter, "reruns", "Requests run again, alone, after their batch failed.")
        self.kernel_failures = declare(
            counter,
            "kernel_failures",
            "Calls of a kernel that raised or timed out.",
            "kernel",
            "error",
        )
        self.recoveries = declare(
            counter, "recoveries", "Failures that af.recover replaced with its default.", "kernel", "error"
        )
        self.loads = declare(counter, "loads", "Attempts to load a version.", "outcome")
        self.version = declare(gauge, "version", "The highest version served.", multiprocess_mode="livemax")

    def include_workers(self, folder: Path) -> None:
        """Reports the sum over all worker processes, which keep their values in this folder."""
        self._source = MultiProcessCollector(None, str(folder))  # type: ignore[no-untyped-call]

    def count_request(self, model: str, protocol: str, code: Code, seconds: float) -> None:
        key = model, protocol, code
        if key not in self._counts:
            self._counts[key] = self._requests.labels(model, protocol, code.name), self._seconds.labels(model)
        counter, histogram = self._counts[key]
        counter.inc()
        histogram.observe(seconds)

    def exposition(self, tf_names: bool = False) -> bytes:
        families = list(self._source.collect())
        if tf_names:
            families += [_in_tf_terms(family) for family in families if family.name in _TF_NAMES]
        everything: Any = SimpleNamespace(collect=lambda: [*families, *self._process.collect()])
        return prometheus.generate_latest(everything)

    def summary(self) -> dict[str, dict[str, Any]]:
        """By model: its counts, and the upper bounds of the buckets that hold its latency's quantiles."""
        totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        buckets: dict[str, list[tuple[float, float]]] = defaultdict(list)
        kernels: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for family in self._source.collect():
            for sample in family.samples:
                model = sample.labels["model"]
                totals[model][sample.name] += sample.value
                if sample.name == "asyncflow_requests_total" and sample.labels["code"] != Code.OK.name:
                    totals[model]["failed"] += sample.value
                elif sample.name in _BY_KERNEL:
                    kernels[model][sample.labels["kernel"]][_BY_KERNEL[sample.name]] += int(sample.value)
                elif sample.name == "asyncflow_request_seconds_bucket":
                    buckets[model].append((float(sample.labels["le"]), sample.value))
        return {
            model: {
                "requests": int(total["asyncflow_requests_total"]),
                "failed": int(total["failed"]),
                "rows_per_batch": total["asyncflow_batch_rows_sum"]
                / (total["asyncflow_batch_rows_count"] or 1),
                "p50": _quantile(buckets[model], 0.5),
                "p99": _quantile(buckets[model], 0.99),
                "kernels": {name: dict(counts) for name, counts in kernels[model].items()},
            }
            for model, total in totals.items()
        }


def _quantile(buckets: list[tuple[float, float]], share: float) -> float | None:
    count = max((seen for _, seen in buckets), default=0)
    bounds = [bound for bound, seen in buckets if count and seen >= share * count and bound <= _SECONDS[-1]]
    return min(bounds, default=None)


def _in_tf_terms(family: Metric) -> Metric:
    """TF Serving's series have other labels, count in microseconds, and have no `_total`."""
    name = _TF_NAMES[family.name]
    renamed = Metric(name, family.documentation, "histogram" if family.type == "histogram" else "unknown")
    for sample in family.samples:
        suffix, labels = sample.name.removeprefix(family.name), dict(sample.labels)
        labels["model_name"] = labels.pop("model")
        if "code" in labels:
            labels["status"] = labels.pop("code")
        if labels.get("le", "+Inf") != "+Inf":
            labels["le"] = str(round(float(labels["le"]) * 1e6))
        if suffix != "_created":
            value = sample.value * 1e6 if suffix == "_sum" else sample.value
            renamed.add_sample(name + suffix.removesuffix("_total"), labels, value)
    return renamed
