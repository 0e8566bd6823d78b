"""Moves a TF Serving deployment to asyncflow, then rolls a new version out on it.

    python examples/from_tf_serving/move.py

The SavedModels, warm-up records, config files, flags and requests are all TF Serving's. Only the name of the
program changes. Each answer is checked against the one that TensorFlow gave. It needs the extras `serve` and
`tensorflow`, but not TensorFlow itself.
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import numpy as np

PROGRAM = [sys.executable, "-m", "asyncflow", "serve"]  # It was ["tensorflow_model_server"].
HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "answers.json").read_text())
MODELS = """
model_config_list {{
  config {{
    name: "parcels"
    base_path: "{base_path}"
    model_platform: "tensorflow"
    model_version_policy {{ latest {{ num_versions: 2 }} }}
    version_labels {{ key: "stable" value: {stable} }}
  }}
}}
"""
BATCHING = "max_batch_size { value: 64 } batch_timeout_micros { value: 0 }"


class Client:
    """Knows only TF Serving's REST API."""

    def __init__(self, port: int) -> None:
        self._url, self._opener = f"http://127.0.0.1:{port}/v1/models/parcels", build_opener(ProxyHandler({}))

    def call(self, path: str, body: Any = None) -> Any:
        with self._opener.open(self._url + path, body and json.dumps(body).encode()) as reply:
            return json.load(reply)

    def wait_for(self, path: str, version: int) -> None:
        for _ in range(1200):
            try:
                if self.call(f"{path}/metadata")["model_spec"]["version"] == str(version):
                    return
            except OSError:  # The server, or the version, isn't there yet.
                pass
            time.sleep(0.1)
        raise SystemExit(f"Version {version} never became available.")

    def check(self, path: str, version: int) -> None:
        self.wait_for(path, version)
        late = np.ravel(self.call(f"{path}:predict", {"instances": RECORDED["parcels"]})["predictions"])
        examples = [dict(zip(("km", "kg", "hour"), parcel)) for parcel in RECORDED["parcels"]]
        regressed = self.call(f"{path}:regress", {"signature_name": "regress", "examples": examples})
        for answer in (late, regressed["results"]):
            np.testing.assert_allclose(answer, RECORDED["late"][str(version)], atol=1e-5)
        print(f"parcels{path}: version {version} answers {late.round(3)}, as TensorFlow did", flush=True)


def add_version(base_path: Path, version: int) -> None:
    staged = shutil.copytree(HERE / "parcels" / str(version), base_path / "incoming")
    staged.rename(base_path / str(version))


def main(folder: Path) -> None:
    base_path, models, batching = folder / "parcels", folder / "models.config", folder / "batching.config"
    add_version(base_path, 1)
    models.write_text(MODELS.format(base_path=base_path, stable=1))
    batching.write_text(BATCHING)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        "--port=0",
        f"--rest_api_port={port}",
        f"--model_config_file={models}",
        "--model_config_file_poll_wait_seconds=1",
        "--enable_batching",
        f"--batching_parameters_file={batching}",
        "--tensorflow_intra_op_parallelism=2",
    ]
    client = Client(port)
    with subprocess.Popen([*PROGRAM, *flags]) as server:
        try:
            client.check("/labels/stable", 1)

            add_version(base_path, 2)
            client.check("", 2)
            client.check("/labels/stable", 1)

            models.write_text(MODELS.format(base_path=base_path, stable=2))
            client.check("/labels/stable", 2)
        finally:
            server.terminate()
    print(f"The server drained, and exited with code {server.returncode}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
