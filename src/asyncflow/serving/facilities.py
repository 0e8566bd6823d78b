"""What all of a server's models and requests share."""

from asyncflow.backends.cores import usable_cores
from asyncflow.serving.children import Children
from asyncflow.serving.metrics import Metrics
from asyncflow.serving.settings import Settings
from asyncflow.serving.transport import budget
from asyncflow.serving.transport.budget import Budget
from asyncflow.serving.transport.guest import Guest

# A child takes about a second to start, so one that has been needed for a request is kept for a good while.
IDLE_CHILD_SECONDS = 900.0
MAX_CHILDREN = 8


class Facilities:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.requests = Budget(settings.max_request_bytes, budget.REQUESTS_AT_ONCE)
        self.replies = Budget(settings.max_reply_bytes, budget.REPLIES_AT_ONCE)
        # They read large requests and write large replies.
        self.children = Children(min(max(2, usable_cores()), MAX_CHILDREN), IDLE_CHILD_SECONDS)
        # Without one, asyncflow runs async kernels on a trio loop of its own, in another thread.
        self.guest: Guest | None = None
