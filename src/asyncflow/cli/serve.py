"""`asyncflow serve`."""

import dataclasses
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import asyncflow as af
from asyncflow.backends.cores import usable_cores
from asyncflow.cli.shared import tf_serving_flags
from asyncflow.cli.shared.imports import ops_option
from asyncflow.cli.shared.model import Model, precision_option
from asyncflow.errors import needs_extra
from asyncflow.ir.text import decode_text
from asyncflow.runtime import Options

if TYPE_CHECKING:
    from asyncflow.serving.models.sources import Functions, Source
    from asyncflow.serving.transport.listening import Ports

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SECONDS = click.FloatRange(0, 10**6, min_open=True)
_COUNT = click.IntRange(min=1)
_LEVEL = click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False)


class _Port(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == "off" else super().convert(value, param, ctx)


def _option(name: str, type: Any, metavar: str, help: str, **more: Any) -> Callable[[Any], Any]:
    return click.option(name, type=type, metavar=metavar, help=help, **more)


@click.command(cls=tf_serving_flags.Command, epilog=tf_serving_flags.HELP)
@click.argument("path", required=False)
@_option(
    "--host", str, "ADDRESS", "By default 127.0.0.1. 0.0.0.0 lets other machines in.", default="127.0.0.1"
)
@_option("--http-port", _Port(0, 65535), "N|off", "By default 8501. 0 picks a free one.")
@_option("--grpc-port", _Port(0, 65535), "N|off", "By default 8500. 0 picks a free one.")
@_option("--workers", _COUNT, "N", "Processes, each with its own copy of the models.", default=1)
@_option("--max-batch-size", click.IntRange(0, 2**31 - 1), "ROWS", "By default 256. 0 turns batching off.")
@_option("--max-queued-rows", _COUNT, "ROWS", "For each signature, by default 8192. More get a 503.")
@_option("--concurrency", _COUNT, "N", "Calls of one signature at once. Fewer make larger batches.")
@_option(
    "--force-batching", str, "MODEL", "Batch this model without a proof. May be repeated.", multiple=True
)
@_option("--timeout", _SECONDS, "SECONDS", "The longest that a request may take, by default 30.")
@_option("--idle-timeout", _SECONDS, "SECONDS", "Close a connection after this, by default 75.", default=75)
@_option(
    "--drain-timeout", _SECONDS, "SECONDS", "For requests to finish after SIGTERM, by default 20.", default=20
)
@_option("--max-request-bytes", _COUNT, "N", "By default 100 MiB, for a body and for its tensors.")
@_option("--max-reply-bytes", _COUNT, "N", "By default 256 MiB. A number in JSON counts as 16.")
@_option(
    "--poll-interval", click.FloatRange(0), "SECONDS", "Look for new versions, by default each 1. 0: once."
)
@_option("--token-file", _FILE, "FILE", "Require the bearer token that this file holds.")
@_option("--tls-cert", _FILE, "FILE", "A PEM certificate chain, for both ports.")
@_option("--tls-key", _FILE, "FILE", "Its private key.")
@_option("--allow-host", str, "NAME", "A proxy's name, for Host and Origin. May be repeated.", multiple=True)
@click.option("--allow-code", is_flag=True, help="Import the kernels.py in a version's folder.")
@click.option("--allow-model-control", is_flag=True, help="Let requests load and unload models.")
@_option(
    "--log-format", click.Choice(["text", "json"]), "text|json", "By default JSON, or text on a terminal."
)
@click.option("--log-requests", is_flag=True, help="Log each inference request.")
@_option("--log-slow", click.FloatRange(0), "SECONDS", "Log where a slower request's time went.")
@_option("--log-level", _LEVEL, "LEVEL", "debug, info (the default), warning or error.", default="info")
@ops_option
@_option("--device", str, "NAME", "cpu (the default), cuda:N or stream:N.")
@_option("--threads", _COUNT, "N", "For each worker. By default they share the cores.")
@click.option("--no-jit", is_flag=True, help="Run the NumPy kernels alone.")
@precision_option
@tf_serving_flags.options
def command(**given: Any) -> None:
    """Serve models to TF Serving and Triton clients, over HTTP and gRPC.

    PATH is one model, or a repository laid out as PATH/NAME/VERSION/, which is watched for new versions.
    It may be a URL such as s3://BUCKET/models.
    """
    with needs_extra("serve", "Serving"):
        from asyncflow.serving import daemon, logs, settings, workers
        from asyncflow.serving.transport import listening, origins

    json_logs = given["log_format"] == "json" if given["log_format"] else not sys.stderr.isatty()
    logs.to_stderr(json_logs, given["log_level"])
    # An option of our own wins over TF Serving's for the same thing.
    chosen = tf_serving_flags.translated(given) | {name: x for name, x in given.items() if x is not None}
    if "token_file" in chosen:
        chosen["token"] = decode_text(chosen["token_file"].read_bytes()).strip()
    count = chosen["workers"]
    if count > 1 and chosen["allow_model_control"]:
        raise af.Error(
            "--allow-model-control needs one worker, as a call reaches only one. Change the folders"
        )
    threads = chosen.get("threads") or (max(1, usable_cores() // count) if count > 1 else None)
    model = Model(
        chosen.get("path", ""),
        ops=chosen["ops"],
        tags=chosen.get("tags", ()),
        device=chosen.get("device"),
        threads=threads,
        no_jit=chosen["no_jit"],
        precision=chosen.get("precision"),
    )
    Options(model.device or "cpu")  # Refuses a device that the machine lacks, before any model is tried.
    source, is_one_model = _source(model, chosen)
    ports = _ports(chosen)
    if not origins.is_local(chosen["host"]) and ports.http and listening.is_loopback(ports.http):
        chosen["allow_host"] += (chosen["host"],)
    names = {field.name for field in dataclasses.fields(settings.Settings)} & chosen.keys()
    server = daemon.Daemon(
        source=source,
        open=partial(_open, model),
        ops=model.ops,
        settings=settings.Settings(**{name: chosen[name] for name in names}),
        ports=ports,
        workers=count,
        drain_timeout=chosen["drain_timeout"],
        json_logs=json_logs,
        log_level=chosen["log_level"],
        needs_a_model=is_one_model,
    )
    if count == 1:
        server.run()
    else:
        workers.supervise(server)


def _source(model: Model, chosen: dict[str, Any]) -> "tuple[Source, bool]":
    """Where the models are, and whether it is a single model."""
    from asyncflow.serving.models import sources

    path = chosen.get("path")
    if (path is None) == ("source" not in chosen):
        raise af.Error("give a PATH to serve, or else TF Serving's --model_base_path or --model_config_file")
    if path is None:
        return chosen["source"], False
    if model.python:
        return [sources.Entry(model.python[1], model.open)].copy, True
    return sources.source_of(path), "://" not in path and sources.is_one_model(Path(os.path.abspath(path)))


def _open(model: Model, path: Path) -> "Functions":
    return dataclasses.replace(
        model, source=str(path), ops=(), tags=model.tags if path.is_dir() else ()
    ).open()


def _ports(chosen: dict[str, Any]) -> "Ports":
    from asyncflow.serving.transport import listening

    http, rpc = chosen.get("http_port", 8501), chosen.get("grpc_port", 8500)
    if http == rpc != 0:
        raise af.Error("both ports are off" if http == "off" else f"HTTP and gRPC can't both use port {http}")
    if ("tls_cert" in chosen) != ("tls_key" in chosen):
        raise af.Error("--tls-cert and --tls-key go together")
    tls = listening.Tls(chosen["tls_cert"], chosen["tls_key"]) if "tls_cert" in chosen else None
    if tls is not None:
        tls.check()
    return listening.Ports(
        http=None if http == "off" else listening.claim(chosen["host"], http, "--http-port"),
        grpc=None if rpc == "off" else listening.claim(chosen["host"], rpc, "--grpc-port"),
        tls=tls,
        idle_timeout=chosen["idle_timeout"],
    )
