import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(example, *arguments, **environment):
    command = [sys.executable, EXAMPLES / example, *arguments]
    ran = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_the_demo_puts_the_right_article_first():
    ranked = output_of("search.py", "I forgot how to log in").partition("Query: ")[2].splitlines()
    assert "forgotten password" in ranked[1]


@pytest.mark.parametrize("hide_redis", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_file_ranks_alike_as_a_library_a_daemon_and_a_batch_job(hide_redis, tmp_path):
    path = "" if hide_redis else os.environ["PATH"]
    output = output_of("ranking/main.py", "where is my package", tmp_path / "profile.svg", PATH=path)
    title, _, *rows = output[output.index("Query: ") :].splitlines()
    assert ("RedisStore" if shutil.which("redis-server", path=path) else "SqliteStore") in title
    assert "Parcels" in rows[0]
    for row in rows:
        library, daemon, batch, stalled = map(float, row.split()[:4])
        assert [daemon, batch] == pytest.approx([library, library], abs=1.1e-4)
        # Only the article without clicks had the default already.
        assert (stalled == library) == ("Invoices" in row)
    assert "click_rate" in (tmp_path / "profile.svg").read_text()
