"""`tensorflow_model_server`'s flags, so that its launch scripts start `asyncflow serve` unchanged."""

import os
from pathlib import Path
from typing import Any

import click

from asyncflow.errors import Error

HELP = (
    "TF Serving's flags work too: --model_name, --model_base_path, --model_config_file, --port, "
    "--rest_api_port, --enable_batching, --batching_parameters_file and others. "
    "Its tuning flags are accepted with a warning."
)

_PORT = click.IntRange(0, 65535)
_HONOURED: dict[str, Any] = {
    "port": _PORT,
    "rest_api_port": _PORT,
    "rest_api_timeout_in_ms": click.IntRange(1, 10**9),
    "rest_api_enable_cors_support": bool,
    "model_name": str,
    "model_base_path": str,
    "model_config_file": str,
    "model_config_file_poll_wait_seconds": int,
    "file_system_poll_wait_seconds": int,
    "saved_model_tags": str,
    "allow_version_labels_for_unavailable_models": bool,
    "enable_model_warmup": bool,
    "num_request_iterations_for_warmup": int,
    "enable_batching": bool,
    "batching_parameters_file": str,
    "monitoring_config_file": str,
    "enable_serialization_as_tensor_content": bool,
    "enable_grpc_healthcheck_service": bool,  # That service is always on.
}
# To ignore these would leave a port open or unprotected that the operator meant not to be.
_REFUSED: dict[str, Any] = {"ssl_config_file": str, "use_alts_credentials": bool, "grpc_socket_path": str}
_IGNORED: dict[str, Any] = {
    **dict.fromkeys(
        [
            "enable_per_model_batching_parameters", "enable_profiler", "enable_signature_method_name_check",
            "flush_filesystem_caches", "prefer_tflite_model", "remove_unused_fields_from_bundle_metagraph",
            "skip_initialize_tpu", "xla_cpu_compilation_enabled", "xla_gpu_compilation_enabled",
        ],
        bool,
    ),
    **dict.fromkeys(
        [
            "grpc_channel_arguments", "grpc_max_threads", "load_retry_interval_micros",
            "max_num_load_retries",
            "mixed_precision", "num_load_threads", "num_tflite_interpreters_per_pool", "num_tflite_pools",
            "num_unload_threads", "per_process_gpu_memory_fraction", "platform_config_file",
            "rest_api_num_threads", "tensorflow_inter_op_parallelism", "tensorflow_intra_op_parallelism",
            "tensorflow_session_config_file", "tensorflow_session_parallelism",
            "thread_pool_factory_config_file",
        ],
        str,
    ),
}  # fmt: skip
_FLAGS = _HONOURED | _REFUSED | _IGNORED
_SETTINGS = {
    "rest_api_enable_cors_support": "cors",
    "allow_version_labels_for_unavailable_models": "allow_labels_for_unavailable",
    "enable_serialization_as_tensor_content": "tensor_content_replies",
}


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """TF Serving's switches are written `--flag` or `--flag=false`."""
        switches = {f"--{name}" for name, type in _FLAGS.items() if type is bool}
        return super().parse_args(ctx, [f"{arg}=true" if arg in switches else arg for arg in args])


def options(command: Any) -> Any:
    for name, type in _FLAGS.items():
        command = click.option(f"--{name}", type=type, default=None, hidden=True)(command)
    return click.version_option(package_name="asyncflow", hidden=True)(command)


def translated(given: dict[str, Any]) -> dict[str, Any]:
    """The options of `serve`, and the server's settings, that the flags among `given` stand for."""
    from asyncflow.serving import logs

    flags = {name: given[name] for name in _FLAGS if given[name] not in (None, "")}
    for name in (name for name in _REFUSED if flags.get(name)):
        raise Error(f"--{name} is not supported. Use --host, --tls-cert, --tls-key and --token-file")
    for name in sorted(flags.keys() & _IGNORED.keys()):
        logs.warning("this TF Serving flag has no effect here", flag=f"--{name}")
    chosen = {setting: flags[name] for name, setting in _SETTINGS.items() if name in flags}
    if "port" in flags:
        chosen |= {"grpc_port": flags["port"] or "off", "http_port": "off"}
    if "rest_api_port" in flags:
        chosen["http_port"] = flags["rest_api_port"] or "off"
    if "rest_api_timeout_in_ms" in flags:
        chosen["timeout"] = flags["rest_api_timeout_in_ms"] / 1000
    if "saved_model_tags" in flags:
        chosen["tags"] = tuple(flags["saved_model_tags"].split(","))
    rounds = max(1, flags.get("num_request_iterations_for_warmup", 1))
    chosen["warmup_rounds"] = rounds if flags.get("enable_model_warmup", True) else 0
    return chosen | _models(flags, given["path"]) | _config_files(flags)


def _models(flags: dict[str, Any], path: str | None) -> dict[str, Any]:
    from asyncflow.serving.models.sources import source_of
    from asyncflow.serving.tf_serving import config

    chosen: dict[str, Any] = {}
    config_poll = max(0, flags.get("model_config_file_poll_wait_seconds", 0))
    polls = [
        seconds for seconds in (flags.get("file_system_poll_wait_seconds", 1), config_poll) if seconds > 0
    ]
    chosen["poll_interval"] = min(polls, default=0)
    if "model_config_file" in flags:
        chosen["source"] = config.ModelConfigFile(
            Path(os.path.abspath(flags["model_config_file"])), config_poll
        )
    elif "model_base_path" in flags:
        chosen["source"] = source_of({flags.get("model_name", "default"): flags["model_base_path"]})
    elif "model_name" in flags and path is not None:
        raise Error("--model_name goes with --model_base_path, in place of PATH")
    return chosen


def _config_files(flags: dict[str, Any]) -> dict[str, Any]:
    from asyncflow.serving.tf_serving import config

    chosen: dict[str, Any] = {}
    if "batching_parameters_file" in flags:
        if not flags.get("enable_batching"):
            raise Error("--batching_parameters_file needs --enable_batching")
        chosen |= config.batching_settings(Path(flags["batching_parameters_file"]))
    if flags.get("enable_batching") is False:
        chosen["max_batch_size"] = 0
    if "monitoring_config_file" in flags:
        chosen["tf_metrics_path"] = config.metrics_path(Path(flags["monitoring_config_file"]))
    return chosen
