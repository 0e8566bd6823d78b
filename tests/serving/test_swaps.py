"""New versions under load."""

import shutil
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.grpc

import asyncflow as af
from tests.serving.daemons import daemon, eventually, put

SIDE = 1024
WEIGHT_BYTES = SIDE * SIDE * 4


def model(version):
    """Answers a row of ones with its version's number."""
    weights = np.full((SIDE, SIDE), version / SIDE, "float32")
    return af.function(lambda x: (x @ weights).max(axis=1)).trace(af.Spec(["n", SIDE], "float32"))


def keep_asking(ask, stop):
    answers = []
    while not stop.is_set():
        answers.append(ask())
        time.sleep(0.005)
    return answers


@pytest.mark.parametrize(("swaps", "clients"), [(30, 2), pytest.param(400, 8, marks=pytest.mark.slow)])
def test_swaps_under_load_fail_no_request_and_memory_levels_off(tmp_path, swaps, clients):
    put(tmp_path, "m", 1, model(1))
    broken, memory, stop = swaps // 2, [], threading.Event()
    with daemon(tmp_path, "--poll-interval", 0.01) as server, ThreadPoolExecutor(clients) as threads:
        triton = tritonclient.grpc.InferenceServerClient(server.grpc)
        input = tritonclient.grpc.InferInput("x", [1, SIDE], "FP32").set_data_from_numpy(
            np.ones((1, SIDE), "f")
        )

        def over_grpc():
            result = triton.infer("m", [input])
            assert result.as_numpy("output")[0] == int(result.get_response().model_version)
            return result.as_numpy("output")[0]

        def over_http():
            return server.predict("m", [[1] * SIDE])[0]

        def state(version):
            statuses = server.http.get(f"/v1/models/m/versions/{version}").json().get("model_version_status")
            return statuses and statuses[0]["state"]

        asking = [threads.submit(keep_asking, ask, stop) for ask in (over_grpc, over_http) * (clients // 2)]
        try:
            for version in range(2, swaps + 2):
                file = put(tmp_path, ".staging", version, model(version))
                if version == broken:
                    file.write_bytes(file.read_bytes()[:-100])
                file.parent.rename(tmp_path / "m" / str(version))
                eventually(lambda v=version: state(v) == ("END" if v == broken else "AVAILABLE"))
                shutil.rmtree(tmp_path / "m" / str(version - 3), ignore_errors=True)
                memory.append(psutil.Process(server.process.pid).memory_info().rss)
        finally:
            stop.set()
        answers = [each.result() for each in asking]

    assert all(seen == sorted(seen) for seen in answers), "a client saw an older version after a newer one"
    seen = set().union(*answers)
    assert broken not in seen and len(seen) > swaps // 2
    # Keeping every version would add 15 times the weights between these two.
    growth = statistics.median(memory[-10:]) - statistics.median(memory[5:15])
    print(f"{sum(map(len, answers))} requests; grew by {growth / 2**20:.1f} MiB to {memory[-1] >> 20} MiB")
    assert growth < 8 * WEIGHT_BYTES
