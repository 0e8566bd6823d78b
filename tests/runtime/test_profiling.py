import json

import numpy as np
import trio

import asyncflow as af


def sleeper(name, seconds):
    async def kernel(x):
        await trio.sleep(seconds)
        return x

    return af.op(returns=lambda x: x, name=name)(kernel)


def test_a_profile_has_lanes_source_lines_and_the_critical_path(tmp_path):
    first, second, aside = sleeper("first", 0.02), sleeper("second", 0.02), sleeper("aside", 0.001)
    f = af.function(lambda x: np.sort(second(first(x))) + aside(x))
    with af.profile() as profile:
        f(np.ones(3))
    f(np.ones(3))

    profile.save(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {record["tid"]: record["args"]["name"] for record in records if record["ph"] == "M"}
    events = {record["name"]: record for record in records if record["ph"] == "X"}
    assert sum(record["name"] == "first" for record in records) == 1
    assert events["first"]["dur"] >= 20_000
    assert events["first"]["ts"] + events["first"]["dur"] <= events["second"]["ts"]
    assert {lanes[events[name]["tid"]] for name in ("first", "aside")} == {"task 1", "task 2"}
    assert lanes[events["sort"]["tid"]].startswith("thread")
    assert events["sort"]["args"]["source"] == f"{__file__}:{f.__wrapped__.__code__.co_firstlineno}"

    path = profile.summary().split("Critical path")[1]
    assert path.index("first") < path.index("second") < path.index("sort")
    assert "aside" not in path


def test_a_call_with_no_event_loop_is_profiled_op_by_op():
    with af.profile() as profile:
        af.function(lambda x: np.sort(x).sum(), jit=False)(np.ones(3))
    assert "2 events" in profile.summary()
