import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import tritonclient.http

from tests.serving.daemons import PATIENCE

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_moving_from_tf_serving():
    command = [sys.executable, EXAMPLES / "from_tf_serving" / "move.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("as TensorFlow did") == 4 and "exited with code 0" in result.stdout
    assert result.stderr.count("replayed warm-up records") == 2


def test_a_fastapi_app_answers_on_its_own_routes_and_on_both_protocols():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        address = f"127.0.0.1:{listening.getsockname()[1]}"
        command = [sys.executable, "-m", "uvicorn", "fastapi_app:app", "--fd", str(listening.fileno())]
        server = subprocess.Popen(command, cwd=EXAMPLES, pass_fds=[listening.fileno()])
    with server, httpx.Client(base_url=f"http://{address}", timeout=PATIENCE, trust_env=False) as client:
        try:
            assert client.post("/users/0/bought/2").status_code == 204
            assert client.get("/users/0/recommendations").json() == ["coffee grinder", "camping stove"]

            expected = [[0, 0, 0, 0.9, 0.4], [0] * 5]
            reply = client.post("/ml/v1/models/scores:predict", json={"instances": [0, 1]})
            np.testing.assert_allclose(reply.json()["predictions"], expected, rtol=1e-6)
            input = tritonclient.http.InferInput("user", [2], "INT64").set_data_from_numpy(np.arange(2))
            with tritonclient.http.InferenceServerClient(f"{address}/ml") as triton:
                np.testing.assert_allclose(triton.infer("scores", [input]).as_numpy("output"), expected, 1e-6)

            assert "status.js" in client.get("/ml", follow_redirects=True).text
            (model,) = client.get("/ml/status.json").json()["models"]
            assert (model["requests"], model["signatures"][0]["batched"]) == (3, True)
        finally:
            server.terminate()
