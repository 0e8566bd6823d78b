import shutil
import subprocess
import sys

from tests.bytecode.programs import HOME


def test_the_table_is_current(tmp_path):
    # In a process of its own, which knows no op that a test has defined.
    subprocess.run([sys.executable, shutil.copy(HOME / "generate_ops.py", tmp_path)], check=True)
    table = (tmp_path / "ops.md").read_text(encoding="utf-8")
    assert "| `call` | `*arguments` | `function: function` | several, control |" in table
    current = table == (HOME / "ops.md").read_text(encoding="utf-8")
    assert current, "run: python bytecode/generate_ops.py"
