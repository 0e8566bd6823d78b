"""Everything at once, with a real Redis."""

import shutil

import pytest

from benchmarks.serving_soak import MODELS, soak


def has_seen_everything(report):
    has_defaults = all(report.answers[model]["default"] for model in ("awaiting", "blocking"))
    return has_defaults and len(report.abuse) >= 4 and all(len(each) > 2 for each in report.versions.values())


@pytest.mark.parametrize(
    ("seconds", "step", "huge"), [(5, 0.5, 10**5), pytest.param(600, 3, 4 * 10**6, marks=pytest.mark.slow)]
)
def test_no_answer_is_wrong_while_stores_fail_and_versions_roll_out_under_abuse(seconds, step, huge):
    assert shutil.which("redis-server"), "install Redis, as with `apt-get install redis-server`"
    report = soak(seconds, step, 30, huge, has_seen_everything)

    assert has_seen_everything(report) and report.wrong == []
    assert set(report.answers["healthy"]) == {"right"}
    assert all(set(report.answers[model]) <= {"right", "default"} for model in MODELS)
    expected = {"endless": 504, "huge body": 200, "huge reply": 200, "reply over the limit": 413}
    assert sorted(report.abuse) == sorted(expected.items())
    if seconds > 60:
        _, middle, last = report.peaks()
        assert (last <= 1.25 * middle).all()
