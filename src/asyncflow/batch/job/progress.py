"""How far a job has got: a bar on a terminal, and log lines elsewhere."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any

log = logging.getLogger("asyncflow.batch")

LOG_SECONDS = 10.0


class Progress:
    """The rate leaves out the rows that an earlier run did."""

    def __init__(self, total: int, resumed: int, bar: bool) -> None:
        self._total, self._resumed, self._done = total, resumed, resumed
        self._began = self._logged = time.monotonic()
        self._bar: Any = None
        if resumed:
            log.info("Resuming: %s of %s rows are done", f"{resumed:,}", f"{total:,}")
        if bar and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(total=total, initial=resumed, unit=" rows", unit_scale=True, leave=False)
        elif not resumed:
            log.info("Scoring %s rows", f"{total:,}")

    def advance(self, rows: int) -> None:
        self.reach(self._done + rows)

    def reach(self, done: int) -> None:
        step, now = max(0, min(done, self._total) - self._done), time.monotonic()
        self._done += step
        if self._bar is not None:
            self._bar.update(step)
        elif now - self._logged >= LOG_SECONDS and self._done > self._resumed:
            self._logged = now
            rate = (self._done - self._resumed) / (now - self._began)
            left = timedelta(seconds=round((self._total - self._done) / rate))
            share = f"{self._done:,} of {self._total:,} rows ({100 * self._done // self._total}%)"
            log.info("%s, %s rows/s, %s left", share, f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}", left)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
