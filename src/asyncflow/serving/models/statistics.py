"""What one version has done in this process: for Triton's statistics extension, and the status page."""

import time
from collections import defaultdict
from typing import Any

from asyncflow.serving import logs
from asyncflow.serving.models.timing import Timing

# The slowest request is on show for this long, unless a slower one comes.
RECENT_SECONDS = 300.0

_TRITON_STAGES = {
    "queue": "wait",
    "compute_input": "read",
    "compute_infer": "batch",
    "compute_output": "write",
}


class Statistics:
    def __init__(self) -> None:
        # Each is a count and its seconds. The batches' are by their size.
        self._successes, self._failures = [0, 0.0], [0, 0.0]
        self._batches: defaultdict[int, list[Any]] = defaultdict(lambda: [0, 0.0])
        self._stages: defaultdict[str, float] = defaultdict(float)
        self._last = self._slowest_at = self._slowest_seconds = 0.0
        self.slowest: dict[str, Any] | None = None

    def count_batch(self, size: int, seconds: float) -> None:
        total = self._batches[size]
        total[0] += 1
        total[1] += seconds

    def count_request(self, timing: Timing, seconds: float, succeeded: bool) -> None:
        total = self._successes if succeeded else self._failures
        total[0] += 1
        total[1] += seconds
        if succeeded:
            for stage, spent in timing.stages.items():
                self._stages[stage] += spent
        self._last = timing.start
        if seconds > self._slowest_seconds or timing.start > self._slowest_at + RECENT_SECONDS:
            self._slowest_at, self._slowest_seconds = timing.start, seconds
            self.slowest = {"request_id": logs.REQUEST.get(), "time": time.time(), **timing.account(seconds)}

    def in_tritons_terms(self) -> dict[str, Any]:
        count, none = self._successes[0], _duration(0, 0)
        stages = {name: _duration(count, self._stages[stage]) for name, stage in _TRITON_STAGES.items()}
        outcomes = {"success": _duration(*self._successes), "fail": _duration(*self._failures)}
        return {
            "last_inference": int(self._last and (time.time() - time.monotonic() + self._last) * 1000),
            "inference_count": sum(size * total[0] for size, total in self._batches.items()),
            "execution_count": sum(total[0] for total in self._batches.values()),
            "inference_stats": outcomes | stages | {"cache_hit": none, "cache_miss": none},
            "batch_stats": [
                {
                    "batch_size": size,
                    "compute_input": _duration(total[0], 0),
                    "compute_infer": _duration(*total),
                    "compute_output": _duration(total[0], 0),
                }
                for size, total in sorted(self._batches.items())
            ],
        }


def _duration(count: float, seconds: float) -> dict[str, int]:
    return {"count": int(count), "ns": int(seconds * 1e9)}
