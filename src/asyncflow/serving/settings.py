"""What can be tuned in a server, with the defaults."""

from collections.abc import Collection
from dataclasses import dataclass, field

from asyncflow.errors import Error


@dataclass(frozen=True, kw_only=True)
class Settings:
    # The most seconds that a request may take. A client may ask for fewer.
    timeout: float = 30.0
    # Bounds a body, the same body inflated, and the tensors that it describes.
    max_request_bytes: int = 100 * 2**20
    # Bounds a reply's tensors. A value that is written out singly, as in JSON, counts as 16 bytes.
    max_reply_bytes: int = 256 * 2**20
    token: str | None = field(default=None, repr=False)
    allow_model_control: bool = False
    # Import the `kernels.py` of a version's folder.
    allow_code: bool = False
    cors: bool = False
    # Names that this server goes by besides the one in `Host`, as behind a proxy.
    allow_host: Collection[str] = ()
    log_requests: bool = False
    # A request that takes more seconds than this is logged, with where they went.
    log_slow: float | None = None
    # Where to serve the metrics under TF Serving's names too.
    tf_metrics_path: str | None = None
    # Reply to TF Serving's Predict with raw bytes, not typed lists.
    tensor_content_replies: bool = False

    # In rows. 0 turns merging and splitting off.
    max_batch_size: int = 256
    max_queued_rows: int = 8192
    # How many seconds a batch that isn't full waits for more rows.
    batch_wait: float = 0.0
    # How many calls of one signature run at once. None chooses from the cores and the function.
    concurrency: int | None = None
    # The models to batch even without a proof.
    force_batching: Collection[str] = ()

    # Seconds between looks at the models' folders. 0 looks once.
    poll_interval: float = 1.0
    # How many times a version's warm-up records are replayed. 0 turns every kind of warm-up off.
    warmup_rounds: int = 1
    allow_labels_for_unavailable: bool = False

    def __post_init__(self) -> None:
        for name in ("timeout", "max_request_bytes", "max_reply_bytes", "max_queued_rows", "concurrency"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise Error(f"{name} must be more than 0, not {value!r}")
        for name in ("max_batch_size", "batch_wait", "poll_interval", "warmup_rounds", "log_slow"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise Error(f"{name} must be 0 or more, not {value!r}")
        if self.token is not None and not (self.token and all("!" <= letter <= "~" for letter in self.token)):
            raise Error("the token must be one word of printable ASCII")
        for name in ("force_batching", "allow_host"):
            if isinstance(value := getattr(self, name), str):
                raise Error(f"{name} is a list of names: write [{value!r}]")
