import shutil
import subprocess
import sys

import pytest

from tests.bytecode.programs import HOME


@pytest.fixture
def table(tmp_path):
    """Made in a process of its own, which knows no op that a test has defined."""
    subprocess.run([sys.executable, shutil.copy(HOME / "generate_ops.py", tmp_path)], check=True)
    return (tmp_path / "ops.md").read_text(encoding="utf-8")


def test_the_table_gives_operands_and_attributes(table):
    assert "| `call` | `*arguments` | `function: function` | several, control |" in table


@pytest.mark.slow
def test_the_table_is_current(table):
    current = table == (HOME / "ops.md").read_text(encoding="utf-8")
    assert current, "run: python bytecode/generate_ops.py"
