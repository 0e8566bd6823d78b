import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import asyncflow as af
from asyncflow import bytecode
from asyncflow.frontend.interface import Interface
from tests.bytecode.programs import HOME

RANK = ("user=[10, 20]", "x=[[1, 0, 0], [0, 0, 1]]")


@pytest.mark.parametrize("name", ["rank.afb", "rank.aft"])
@pytest.mark.parametrize("options", [(), ("--no-jit",), ("--threads", 1, "--device", "cpu")])
def test_a_compiled_function_runs_on_files_and_json(asyncflow, name, options):
    asyncflow("compile", "scoring.py:rank", "-o", name)
    np.save("x.npy", np.eye(3, dtype="float32"))
    Path("user.json").write_text("[10, 20, 30]\r\n", encoding="utf-8-sig")
    asyncflow("run", name, "--ops", "scoring.py", "x=x.npy", "user=user.json", "-o", "out.npz", *options)
    with np.load("out.npz") as saved:
        assert {key: saved[key].tolist() for key in saved} == {"score": [11, 25, 39], "calls": 1}


def test_a_json_argument_may_start_with_a_byte_order_mark(asyncflow):
    Path("twice.py").write_text("def twice(x):\n    return 2 * x\n")
    Path("x.json").write_text("[1, 2]", encoding="utf-8-sig")
    assert asyncflow("run", "twice.py:twice", "x=x.json").stdout == "output: int64[2]\n[2, 4]\n"


def test_results_are_printed_with_their_types(asyncflow):
    printed = asyncflow("run", "scoring.py:rank", "--ops", "scoring", *RANK).stdout
    assert printed == "score: float32[2]\n[11., 29.]\ncalls: int64[]\n1\n"


@pytest.mark.parametrize("options", [(), ("--no-jit",)])
def test_a_plain_function_is_traced_for_the_arguments(asyncflow, options):
    printed = asyncflow("run", "scoring.py:plain", "x=[1, 2]", "scale=3", *options).stdout
    assert printed == "output.0: int64[2]\n[3, 6]\noutput.1: int64[]\n3\n"


def test_static_and_starred_arguments_can_be_given(asyncflow):
    result = asyncflow(
        "run", "scoring.py:options", "x=[[1, 2], [3, 4]]", "more=[1]", "axes=[0, 1]", "mode=on"
    )
    assert result.stdout.endswith("\n14\n")


@pytest.mark.parametrize(
    ("given", "text"), [("007", b"007"), ('"é"', "é".encode()), ('["a", ""]', [b"a", b""])]
)
def test_strings_and_narrow_floats_are_saved_without_a_pickle(asyncflow, given, text):
    np.save("half.npy", np.float32([1.5]))
    asyncflow(
        "run", "scoring.py:both", "--signature", "echo", f"text={given}", "half=half.npy", "-o", "o.npz"
    )
    with np.load("o.npz") as saved:
        assert (saved["file"].tolist(), saved["half.twice"].tolist()) == (text, [3])


def test_nested_arguments_and_results_have_the_names_that_the_server_uses(asyncflow):
    np.save("a.npy", np.float32([5, 7]))
    asyncflow("run", "scoring.py:nested", "row.a=a.npy", "row.b.0=1", "-o", "o.npz")
    interface = Interface(sys.modules["scoring"].nested)
    with np.load("o.npz") as saved:
        assert (list(interface.inputs), list(interface.outputs)) == (["row.a", "row.b.0"], list(saved))
        assert saved["output.0"].tolist() == [4, 6]
    assert "[4.]" in asyncflow("run", "scoring.py:nested", 'row={"a": [5], "b": [1]}').stdout
    assert "'row.b.0' is missing" in asyncflow("run", "scoring.py:nested", "row.a=a.npy", exits=2).stderr


def test_a_graph_def_takes_its_feeds_and_fetches_from_options(asyncflow):
    float32 = "value { type: DT_FLOAT }"
    Path("g.pbtxt").write_text(f"""
        node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" {float32} }} }}
        node {{ name: "y" op: "Neg" input: "x" attr {{ key: "T" {float32} }} }}
        node {{ name: "z" op: "Square" input: "y" attr {{ key: "T" {float32} }} }}""")
    asyncflow("compile", "g.pbtxt", "--input", "x:0", "--output", "y:0,z:0", "-o", "g.afb")
    assert asyncflow("run", "g.afb", "x:0=[3]").stdout == "y:0: float32[1]\n[-3.]\nz:0: float32[1]\n[9.]\n"


def test_the_summary_names_the_op_that_prevents_batching(asyncflow):
    assert re.search(
        r"rows +not proved.* at .*scoring\.py:\d+", asyncflow("inspect", "scoring.py:nested").stdout
    )
    Path("m.aft").write_text("func @main(%x: int8[n]) { %y = negative(%x) return %y }")
    assert "rows    independent, so" in asyncflow("inspect", "m.aft").stdout
    Path("m.aft").write_text("func @main(%x: int8[n]) { %y = negative(%x) %z = recover(%y, %x) return %z }")
    assert "rows    independent while nothing fails" in asyncflow("inspect", "m.aft").stdout


def test_a_failed_run_exits_1_and_still_saves_its_profile(asyncflow):
    result = asyncflow("run", "scoring.py:rank", "user=[-1]", "x=[[1, 2, 3]]", "--profile", "t.json", exits=1)
    assert re.search(r"check failed at .*scoring\.py:17.*id is negative", result.stderr)
    assert "Critical path" in result.stderr
    assert "cli_test_bias" in str(json.loads(Path("t.json").read_text())["traceEvents"])


def test_bench_fills_in_the_sizes_that_share_a_name(asyncflow):
    printed = asyncflow("bench", "scoring.py:rank", "--shape", "x=7x3", "--seconds", 0).stdout
    assert "user: int64[7]" in printed and "x: float32[7, 3]" in printed
    assert re.search(r"median +[0-9.]+ (us|ms|s)\n", printed)
    assert sys.modules["scoring"].calls.read() == 6


def test_bench_traces_a_plain_function_for_its_shapes(asyncflow):
    assert (
        "x: float32[2, 5]"
        in asyncflow("bench", "scoring.py:plain", "--shape", "x=2x5", "--seconds", 0).stdout
    )


def test_the_summary_gives_inputs_outputs_and_the_fingerprint(asyncflow):
    asyncflow("compile", "scoring.py:both", "-o", "m.afb")
    printed = asyncflow("inspect", "m.afb").stdout
    for line in (
        "signature echo",
        "input x float32[n, 3]",
        "output half.twice bfloat16[1]",
        "state 1 variable",
    ):
        assert line in " ".join(printed.split())
    assert af.load("m.afb").fingerprint in printed
    assert "echo" not in asyncflow("inspect", "m.afb", "--signature", "rank").stdout


def test_text_and_bytecode_convert_without_loss(asyncflow):
    original = HOME / "v1" / "everything.afb"
    Path("m.aft").write_bytes(asyncflow("inspect", original, "--text").stdout_bytes)
    asyncflow("compile", "m.aft", "-o", "m.afb")
    assert Path("m.afb").read_bytes() == bytecode.encode(bytecode.read(original))


def test_the_plan_shows_segments_kernels_and_fallbacks(asyncflow):
    printed = asyncflow("inspect", "scoring.py:rank", "--plan", "--no-jit").stdout
    assert "segment" in printed and "python cli_test_bias" in printed and "fallback matmul" in printed


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run none.afb", "none.afb: there is no such file"),
        ("inspect none.afb --text", "none.afb: No such file"),
        ("inspect junk.afb", "junk.afb: it is not asyncflow bytecode"),
        ("inspect junk.npy", "ends in one of"),
        ("inspect scoring.py", "scoring.py:predict"),
        ("inspect scoring.py:rnak", "no function 'rnak'; it has rank"),
        ("inspect none.py:f", "none.py: there is no such file"),
        ("inspect syntax.py:f", "SyntaxError"),
        ("inspect raises.py:f", "raises.py:2: ZeroDivisionError"),
        ("inspect scoring.py:rank --ops no.such.module", "can't import no.such.module"),
        ("inspect scoring.py:rank --tag serve", "don't apply"),
        ("inspect scoring.py:rank --text --plan", "choose one"),
        ("inspect scoring.py:rank --graph g.png", "must end in .svg"),
        ("compile scoring.py:plain -o m.afb", "has no trace yet"),
        ("compile scoring.py:rank -o m.onnx", "must end in .afb"),
        ("compile scoring.py:rank -o none/m.afb", "none/m.afb: No such file"),
        ("run scoring.py:broken x=1", "undefined"),
        ("run scoring.py:both", "--signature. The model has: rank, echo"),
        ("run scoring.py:rank --signature other", "no signature 'other'"),
        ("run scoring.py:rank --device abacus", "abacus"),
        ("run scoring.py:rank x", "expected NAME="),
        ("run scoring.py:rank x=1 x=2", "given twice"),
        ("run scoring.py:rank x=[1,", "argument 'x'.*nor JSON"),
        ("run scoring.py:rank x=none.npy", "argument 'x': can't read none.npy"),
        ("run scoring.py:rank x=junk.npy", "argument 'x': can't read junk.npy"),
        ("run scoring.py:rank x=pickled.npy", "argument 'x': can't read pickled.npy"),
        ("run scoring.py:rank -o out.csv", "must end in .npz"),
        ("run scoring.py:rank -o none/out.npz", "no folder none"),
        ("run m.afb user=[1]", "argument 'x' is missing"),
        ("run m.afb user=[1] x=[[1,2]]", r"'x' should be float32\[n, 3\], not float32\[1, 2\]"),
        ("run scoring.py:rank user=[1] x=[[1,2]]", r"'x' should be float32\[n, 3\], not float32\[1, 2\]"),
        ("bench m.afb --shape y=1", "inputs are: user, x"),
        ("bench m.afb --shape x=big", "like 1x128"),
        ("bench m.afb --shape x=2x2", "'x' should be"),
        ("bench m.afb --shape x=9999999999x9999999999", "can't make an input"),
        ("bench scoring.py:echo", "--shape text="),
    ],
)
def test_a_mistake_is_one_message_and_exit_code_2(asyncflow, command, message):
    asyncflow("compile", "scoring.py:rank", "-o", "m.afb")
    for name, content in {
        "junk.afb": "?" * 99,
        "junk.npy": "?",
        "syntax.py": "def",
        "raises.py": "\n1 / 0",
    }.items():
        Path(name).write_text(content)
    np.save("pickled.npy", np.array([None]))
    result = asyncflow(*command.split(), exits=2)
    assert result.stdout == "" and result.stderr.startswith("Error: ")
    assert re.search(message, result.stderr)


def test_a_fresh_process_says_which_kernel_it_needs_and_runs_once_it_has_it(asyncflow):
    asyncflow("compile", "scoring.py:rank", "-o", "m.afb")
    command = [sys.executable, "-m", "asyncflow", "run", "m.afb", *RANK, "--no-jit"]
    without = subprocess.run(command, capture_output=True, text=True)
    assert without.returncode == 2 and "Traceback" not in without.stderr
    assert "cli_test_bias" in without.stderr and "--ops" in without.stderr
    assert "[11., 29.]" in subprocess.check_output([*command, "--ops", "scoring.py"], text=True)


def test_help_lists_the_subcommands_without_loading_what_they_run():
    script = "import sys; from asyncflow.cli import main\n"
    script += "main(['--help'], standalone_mode=False); print(*sys.modules)"
    words = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert words >= {"compile", "inspect", "run", "bench"}
    assert not words & {"llvmlite", "onnx", "uvicorn", "grpc", "pyarrow", "dask"}
