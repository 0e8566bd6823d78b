"""A model's `config.pbtxt`. What can't be honoured and would change an answer refuses the model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from google.protobuf import text_format

from asyncflow.errors import Error
from asyncflow.ir import DType
from asyncflow.protos import Message, declare
from asyncflow.serving.models.sources import Policy
from asyncflow.serving.open_inference.messages import messages
from asyncflow.serving.open_inference.tensors import DATATYPES
from asyncflow.serving.settings import Settings

CONFIG_FILE = "config.pbtxt"

# Read only as text, where a field's number plays no part. The contents of an `Empty` are passed over.
_schema = declare(
    "triton.config",
    """
    message Reshape { repeated int64 shape = 1; }
    message Tensor {
      string name = 1;
      inference.DataType data_type = 2;
      repeated int64 dims = 3;
      Reshape reshape = 4;
      string label_filename = 5;
      bool optional = 6;
      bool allow_ragged_batch = 7;
      bool is_shape_tensor = 8;
    }
    message VersionPolicy {
      message Latest { uint32 num_versions = 1; }
      message Specific { repeated int64 versions = 1; }
      oneof choice { Latest latest = 1; inference.Empty all = 2; Specific specific = 3; }
    }
    message DynamicBatching {
      uint64 max_queue_delay_microseconds = 1;
      inference.Empty default_queue_policy = 2;
    }
    message Step {
      string model_name = 1;
      int64 model_version = 2;
      map<string, string> input_map = 3;
      map<string, string> output_map = 4;
    }
    message Ensemble { repeated Step step = 1; }
    message Parameter { string string_value = 1; }
    message Transactions { bool decoupled = 1; }
    message Config {
      string platform = 1;
      string backend = 2;
      VersionPolicy version_policy = 3;
      oneof batch_limit { int32 max_batch_size = 4; }
      repeated Tensor input = 5;
      repeated Tensor output = 6;
      DynamicBatching dynamic_batching = 7;
      Ensemble ensemble_scheduling = 8;
      string default_model_filename = 9;
      map<string, Parameter> parameters = 10;
      Transactions model_transaction_policy = 11;
      inference.Empty sequence_batching = 12;
      repeated inference.Empty batch_input = 13;
      repeated inference.Empty batch_output = 14;
      inference.Empty model_operations = 15;
      inference.Empty model_repository_agents = 16;
      repeated inference.Empty instance_group = 17;
      inference.Empty optimization = 18;
      repeated inference.Empty model_warmup = 19;
      inference.Empty response_cache = 20;
    }
    """,
    messages,
)
# The colon before a list of messages may be left out, but Python's parser needs it to pass over one.
_BEFORE_A_LIST = re.compile(r"""#.*|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|(?P<bare>(?<=\w)\s*+)\[""")
_RUNTIMES = {
    *("", "asyncflow", "ensemble", "onnxruntime", "onnxruntime_onnx", "onnx_onnxv1", "openvino"),
    *("tensorflow", "tensorflow_savedmodel", "armnn_tflite", "tflite"),
}
_REFUSED = ("sequence_batching", "batch_input", "batch_output", "model_operations", "model_repository_agents")
_IGNORED = ("instance_group", "optimization", "model_warmup", "response_cache", "default_queue_policy")
_DTYPES = {f"TYPE_{name.replace('BYTES', 'STRING')}": dtype for dtype, name in DATATYPES.items()}


@dataclass(frozen=True)
class Tensor:
    dtype: DType | None
    # Without the rows, as clients see it; and as the model does, if that differs. -1 is any size.
    dims: tuple[int, ...]
    reshape: tuple[int, ...] | None
    label_file: str


@dataclass(frozen=True)
class Step:
    model: str
    version: int | None
    # From the member's names to the ensemble's.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Config:
    """A version is loaded again when this changes."""

    # Why the model can't be served.
    problem: str | None = None
    policy: Policy = field(default_factory=Policy, compare=False)
    file_name: str = ""
    signature: str = ""
    max_batch_size: int | None = None
    queue_delay: float = 0.0
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    labels: Mapping[str, tuple[bytes, ...]] = field(default_factory=dict)
    steps: tuple[Step, ...] = ()
    ignored: tuple[str, ...] = field(default=(), compare=False)

    def applied_to(self, settings: Settings) -> Settings:
        """A server that was told not to batch doesn't."""
        limit = settings.max_batch_size
        if limit and self.max_batch_size is not None:
            limit = self.max_batch_size
        return replace(settings, max_batch_size=limit, batch_wait=self.queue_delay or settings.batch_wait)


def config_in(folder: Path) -> Config:
    if not (folder / CONFIG_FILE).is_file():
        return Config()
    config = Config()
    try:
        config = _parsed(_read(folder, CONFIG_FILE))
        files = {name: each.label_file for name, each in config.outputs.items() if each.label_file}
        return replace(config, labels={name: _lines(_read(folder, files[name])) for name in files})
    except Error as error:
        return replace(config, problem=f"{CONFIG_FILE}: {error}")


def _read(folder: Path, name: str) -> bytes:
    try:
        return (folder / _inside(name)).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise Error(f"can't read {name!r}: {error.strerror}") from None


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise Error(f"{name!r} is outside the model's folder")
    return name


@lru_cache(256)
def _lines(data: bytes) -> tuple[bytes, ...]:
    if b"\0" in data:
        raise Error("a file of labels is not UTF-8 text; save it again as that")
    return tuple(line.rstrip() for line in data.rstrip().splitlines())


@lru_cache(1024)
def _parsed(data: bytes) -> Config:
    try:
        text = "\n".join(data.decode().splitlines())
        text = _BEFORE_A_LIST.sub(lambda match: match[0] if match["bare"] is None else f":{match[0]}", text)
        message = text_format.Parse(text, _schema.Config(), allow_unknown_field=True)
    except UnicodeDecodeError:
        raise Error("it is not UTF-8 text; save it again as that") from None
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise Error(str(error)) from None
    if refused := list(_refusals(message)):
        raise Error(f"{', '.join(refused)} can't be honoured here, and the answers would differ without it")
    if message.max_batch_size < 0:
        raise Error("max_batch_size can't be negative")
    if message.platform == "ensemble" and not message.ensemble_scheduling.step:
        raise Error("an ensemble needs steps, in ensemble_scheduling")
    present = _present(message) | _present(message.dynamic_batching)
    return Config(
        policy=Policy.of(message.version_policy),
        file_name=_inside(message.default_model_filename),
        signature=message.parameters["TF_SIGNATURE_DEF"].string_value,
        max_batch_size=message.max_batch_size if "max_batch_size" in present else None,
        queue_delay=message.dynamic_batching.max_queue_delay_microseconds / 1e6,
        inputs={each.name: _tensor(each) for each in message.input},
        outputs={each.name: _tensor(each) for each in message.output},
        steps=tuple(map(_step, message.ensemble_scheduling.step)),
        ignored=tuple(name for name in _IGNORED if name in present),
    )


def _present(message: Message) -> set[str]:
    return {field.name for field, _ in message.ListFields()}


def _refusals(config: Message) -> Iterator[str]:
    yield from (name for name in _REFUSED if name in _present(config))
    for kind in ("platform", "backend"):
        if getattr(config, kind) not in _RUNTIMES:
            yield f"the {kind} {getattr(config, kind)!r}"
    if (tag := config.parameters["TF_GRAPH_TAG"].string_value) not in ("", "serve"):
        yield f"TF_GRAPH_TAG {tag!r}"
    flags = ["allow_ragged_batch", "is_shape_tensor", *["optional"] * bool(config.ensemble_scheduling.step)]
    for tensor in (*config.input, *config.output):
        yield from (f"{flag} on {tensor.name!r}" for flag in flags if getattr(tensor, flag))


def _tensor(tensor: Message) -> Tensor:
    type = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number.get(tensor.data_type)
    reshape = tuple(tensor.reshape.shape) if tensor.HasField("reshape") else None
    return Tensor(_DTYPES.get(getattr(type, "name", "")), tuple(tensor.dims), reshape, tensor.label_filename)


def _step(step: Message) -> Step:
    version = step.model_version if step.model_version > 0 else None
    return Step(step.model_name, version, dict(step.input_map), dict(step.output_map))
