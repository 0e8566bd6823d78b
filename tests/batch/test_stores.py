"""An object store and a web server as they behave, both on loopback."""

import gzip
import http.server
import io
import json
import os
import socket
import threading
import time
from pathlib import Path
from urllib.parse import parse_qs

import fsspec
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.job import locks, pipeline
from asyncflow.batch.storage import place_of
from tests.batch import processes
from tests.batch.models import double, people, with_lookup


class Store:
    """moto, behind a policy that allows only what is under `bucket/team/`."""

    def __init__(self, app):
        self._app, self.is_down, self.is_limited, self.denied = app, False, False, []

    def __call__(self, request, reply):
        path, method = request["PATH_INFO"], request["REQUEST_METHOD"]
        prefix = parse_qs(request["QUERY_STRING"]).get("prefix", [""])[0]
        if self.is_limited and not (
            path.startswith("/bucket/team/") or (method == "GET" and prefix.startswith("team/"))
        ):
            self.denied.append((method, path, request["QUERY_STRING"]))
            reply("403 Forbidden", [])
            return [b"<Error><Code>AccessDenied</Code></Error>"]
        if self.is_down:
            request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionError
        return self._app(request, reply)


@pytest.fixture(scope="module")
def running_store():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    store = Store(create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, store, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    options = {"endpoint_url": f"http://127.0.0.1:{server.server_port}", "key": "dummy", "secret": "dummy"}
    options |= {
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"retries": {"max_attempts": 0}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("FSSPEC_S3", json.dumps(options))
        patch.setitem(fsspec.config.conf, "s3", options)
        patch.setattr("s3fs.S3FileSystem.retries", 1)
        fsspec.filesystem("s3").mkdir("bucket")
        store.is_limited = True
        yield store
    server.shutdown()


@pytest.fixture
def store(running_store, folder):
    running_store.url, running_store.is_down = f"s3://bucket/team/{folder.name}", False
    yield running_store
    assert not running_store.denied


def names_in(url):
    return sorted(place_of(url).children())


def test_a_job_needs_nothing_outside_its_prefix_and_takes_no_name_for_a_glob(store):
    pq.write_table(people(10), "in.parquet")
    for name in (
        "in[1]/day=1/a.parquet",
        "run1.parquet",
        ".run1.parquet.partial",
        ".run1.parquet.checkpoint/x",
    ):
        place_of(f"{store.url}/{name}").write(Path("in.parquet").read_bytes())
    before = names_in(store.url)
    batch.run(double, f"{store.url}/in[1]", f"{store.url}/run[1].parquet", keep="day")
    assert names_in(store.url) == sorted([*before, "run[1].parquet"])
    table = pq.read_table(io.BytesIO(place_of(f"{store.url}/run[1].parquet").read()))
    assert table.to_pydict() == {"day": ["1"] * 10, "output": list(range(0, 20, 2))}


def test_new_parts_replace_all_the_old_ones_and_no_other_file(store):
    async def lookup(user):
        return user

    pq.write_table(people(4), "in.parquet")
    url = f"{store.url}/out[a]/"
    batch.run(with_lookup(lookup), "in.parquet", url, batch_size=1)
    assert len(names_in(url)) == 5
    batch.run(double, "in.parquet", url, overwrite=True)
    assert names_in(url) == ["_SUCCESS", "part-000000000000.parquet"]
    assert names_in(store.url) == ["out[a]"]
    place_of(f"{url}mine.txt").write(b"mine")
    with pytest.raises(af.Error, match="never emptied"):
        batch.run(double, "in.parquet", url, overwrite=True)


def test_an_outage_stops_the_job_with_a_message_and_it_resumes(store, monkeypatch):
    monkeypatch.setattr(pipeline, "PIECE_BYTES", 1)
    outages = [True]

    async def lookup(user):
        if 40 in user and outages:
            store.is_down = outages.pop()
        return user

    pq.write_table(people(60), "in.parquet")
    function, url = with_lookup(lookup), f"{store.url}/out.csv"
    with pytest.raises(batch.JobError, match=r"can't write s3://.*resumes"):
        batch.run(function, "in.parquet", url, batch_size=10, concurrency=1)
    for inputs, output in ((f"{store.url}/in.parquet", "out.csv"), ("in.parquet", url)):
        with pytest.raises(af.Error, match=r"can't (read|write) s3://.*Connection"):
            batch.run(function, inputs, output)
    store.is_down = False
    assert batch.run(function, "in.parquet", url).resumed > 0
    assert place_of(url).read().split()[1:] == [b"%d" % user for user in range(60)]


def test_a_lease_is_renewed_again_after_an_outage(store, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.01)
    lock, holder, failed = place_of(f"{store.url}/.out.csv.lock"), locks._holder, threading.Event()

    def watched(place):
        try:
            return holder(place)
        except Exception:
            failed.set()
            raise

    monkeypatch.setattr(locks, "_holder", watched)
    with locks.locked(place_of(f"{store.url}/out.csv")) as check:
        store.is_down = True
        assert failed.wait(120)
        store.is_down, back = False, time.time()
        while holder(lock)["time"] < back:
            assert time.time() < back + 120
        check()


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("--scheduler", "local", "--workers", "2")], ids=["here", "dask"])
def test_a_killed_job_gives_a_clean_runs_parts(command, store, more):
    command(*processes.arguments("clean/"))
    url = f"{store.url}/out/"
    for victim in (700, 2100):
        Path(f"SIGKILL-{victim}").touch()
    # Dask outlives its workers.
    while (done := processes.run(processes.arguments(url, *more))).returncode:
        assert done.returncode == -9, done.stderr
        assert not names_in(url)
    assert not list(Path().glob("SIGKILL-*"))
    processes.assert_same(url, "clean/")
    assert names_in(store.url) == ["out", "out.csv"]


def test_a_file_system_that_refuses_unknown_options_is_given_none(score, folder):
    class Strict(MemoryFileSystem):
        protocol = "strict"

        def __init__(self):
            super().__init__()

    fsspec.register_implementation("strict", Strict, clobber=True)
    place_of(f"strict://{folder.name}/in.csv").write(b"user\n4\n")
    assert score(double, f"strict://{folder.name}/in.csv") == {"output": [8]}
    place_of(f"strict://{folder.name}/in.csv").remove()


class Handler(http.server.BaseHTTPRequestHandler):
    """The first folder of a path says how it answers."""

    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self.answer(lambda body: None)

    def do_GET(self):
        self.answer(self.wfile.write)

    def answer(self, send):
        _, manner, name = self.path.partition("?")[0].split("/")
        status, body, headers = int(manner) if manner.isdecimal() else 200, Path(name).read_bytes(), {}
        if manner == "ranges" and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body, headers = (
                206,
                body[first : last + 1],
                {"Content-Range": f"bytes {first}-{last}/{len(body)}"},
            )
        if manner == "gzip":
            body, headers = gzip.compress(body), {"Content-Encoding": "gzip"}
        if manner in ("chunked", "cut"):
            body = b"%x\r\n%s\r\n%s" % (len(body), body, b"0\r\n\r\n" * (manner == "chunked"))
            headers["Transfer-Encoding"] = "chunked"
        else:
            headers["Content-Length"] = len(body)
        self.send_response(status)
        for header in {**headers, "Connection": "close"}.items():
            self.send_header(*header)
        self.end_headers()
        send(body)


@pytest.fixture(scope="module")
def web():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("manner", ["ranges", "whole", "chunked", "gzip"])
@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_a_web_servers_file_is_read_however_it_is_sent(score, web, manner, format, monkeypatch):
    monkeypatch.setattr("fsspec.implementations.http.HTTPFile.DEFAULT_BLOCK_SIZE", 1000)
    (pq.write_table if format == "parquet" else pyarrow.csv.write_csv)(people(1000), f"in.{format}")
    assert score(double, f"{web}/{manner}/in.{format}?signature=a") == {"output": list(range(0, 2000, 2))}


@pytest.mark.parametrize(("manner", "message"), [("404", "no such file"), ("503", "503"), ("cut", "payload")])
def test_a_web_servers_failure_is_named(score, web, manner, message):
    Path("in.csv").write_text("user\n1\n")
    with pytest.raises(af.Error, match=message):
        score(double, f"{web}/{manner}/in.csv")
    assert os.listdir() == ["in.csv"]


@pytest.mark.parametrize("manner", ["whole", "404", "503", "cut"])
def test_a_links_secrets_are_in_no_message_and_no_reject(score, web, manner):
    Path("in.csv").write_text("user\n1\nbad\n")
    link = f"{web.replace('//', '//me:hush@')}/{manner}/in.csv?part=2&X-Amz-Signature=hush&sig=hush"
    try:
        score(double, link, rejects="rejects.jsonl")
        said = Path("rejects.jsonl").read_text()
    except af.Error as error:
        said = str(error)
    assert "in.csv?part=2&X-Amz-Signature=" in said and "hush" not in said, said
    if manner == "404":  # As when the file goes while the job runs.
        with pytest.raises(FileNotFoundError, match=r"sig=\*\*\*$"):
            place_of(link).read()
