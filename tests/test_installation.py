"""Installs asyncflow as a user would, outside the checkout: `make test-installation`."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The interpreters to install into, separated by spaces.
PYTHONS = os.environ.get("PYTHONS", "").split() or [sys.executable]
CORPUS = ROOT / "tests" / "importers"
SAVED_MODEL = ROOT / "examples" / "ranking" / "scorer"

MAKE_MODEL = """
import asyncflow as af
af.save("double.afb", af.function(lambda x: x * 2).trace(af.Spec(["n"], "int64")))
assert af.load("double.afb")["main"]([21]) == 42
open("rows.csv", "w").write("x\\n21\\n")
"""
SERVE_ONE_REQUEST = """
import json, subprocess, sys, urllib.request
command = [sys.executable, "-m", "asyncflow", "serve", "double.afb", "--http-port", "0", "--grpc-port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
    try:
        for line in daemon.stderr:
            if '"listening"' in line:
                url = json.loads(line)["http"] + "/v1/models/double:predict"
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                sys.exit(json.load(direct.open(url, b'{"inputs": [21]}')) != {"outputs": [42]})
            print(line, file=sys.stderr)
        sys.exit(daemon.wait())
    finally:
        daemon.terminate()
"""
DECODER = """
func @main(%file: string[]) {
  %pixels = decode_image(%file) {
    channels = 3, every_frame = false, fast_transform = false, fast_upsampling = false
  }
  return %pixels
}
"""
# JPEG and PNG each have a codec of their own.
DECODE_PICTURES = """
import io, asyncflow as af, PIL.Image
for format in ("JPEG", "PNG"):
    PIL.Image.new("RGB", (3, 2), "white").save(file := io.BytesIO(), format)
    assert af.load("decoder.aft")["main"](file.getvalue()).tolist() == [[[[255] * 3] * 3] * 2]
"""
TOKENIZE = """
import sys, asyncflow as af
assert af.load(sys.argv[1])["main"](["Tea cups"])["text"] == b"tea cups"
"""
STABLEHLO = """
import asyncflow as af
open("negate.mlir", "w").write('''
func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> {
  %y = stablehlo.negate %x : tensor<1xf32>
  return %y : tensor<1xf32>
}''')
assert af.load("negate.mlir")["main"]([2.0])["output_0"] == -2
"""
FROM_TORCH = """
import asyncflow as af, torch
assert af.from_torch(torch.nn.ReLU(), af.Spec(["n"], "float32"))([-1.0, 2.0]).tolist() == [0, 2]
"""
ON_A_GPU = ["-m", "asyncflow", "run", "double.afb", "x=[21]", "--device", "cuda"]
# What each extra allows, as Python's arguments.
JOBS = {
    "onnx": ["-m", "asyncflow", "bench", *sorted(CORPUS.rglob("*.onnx"))[:1], "--seconds", "0.1"],
    "tensorflow": [
        "-m",
        "asyncflow",
        "run",
        SAVED_MODEL,
        "similarity=[[1]]",
        "click_rate=[[0]]",
        "--signature=serve",
    ],
    "serve": ["-c", SERVE_ONE_REQUEST],
    "batch": ["-m", "asyncflow", "batch", "double.afb", "rows.csv", "-o", "out.parquet", "--overwrite"],
    "text": ["-c", TOKENIZE, ROOT / "bytecode" / "v1" / "tokenizer.afb"],
    "stablehlo": ["-c", STABLEHLO],
}


def run(folder, *command, exits=0):
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ran.returncode == exits, ran.stderr
    return ran


def installed(folder, base, *requirements):
    run(folder, base, "-m", "venv", "--without-pip", "venv")
    python = folder / "venv" / "bin" / "python"
    run(folder, sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements)
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.installation
@pytest.mark.parametrize("base", PYTHONS)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(source, base, wheel, tmp_path):
    url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    python = installed(tmp_path, base, f"asyncflow[onnx] @ {url}", "huggingface_hub", "tokenizers")
    assert "Refunds" in run(tmp_path, python, ROOT / "examples" / "search.py").stdout.split("Query: ")[1][:60]
    assert "compile" in run(tmp_path, python.with_name("asyncflow"), "--help").stdout


@pytest.mark.installation
@pytest.mark.parametrize("extra", JOBS)
def test_an_extra_works_alone(extra, wheel, tmp_path):
    python = installed(tmp_path, sys.executable, f"{wheel}[{extra}]")
    run(tmp_path, python, "-c", MAKE_MODEL)
    run(tmp_path, python, *JOBS[extra])


@pytest.mark.installation
def test_the_images_extra_works_alone(wheel, tmp_path):
    python = installed(tmp_path, sys.executable, f"{wheel}[images]")
    (tmp_path / "decoder.aft").write_text(DECODER)
    run(tmp_path, python, "-c", DECODE_PICTURES)


@pytest.mark.installation
def test_the_tracing_extra_works_alone(wheel, tmp_path, monkeypatch):
    python = installed(tmp_path, sys.executable, f"{wheel}[tracing]")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    run(tmp_path, python, "-c", MAKE_MODEL)
    assert "request double" in run(tmp_path, python, *JOBS["serve"]).stdout


@pytest.mark.installation
def test_the_torch_extra_works_alone(wheel, tmp_path):
    run(tmp_path, installed(tmp_path, sys.executable, f"{wheel}[torch]", "torch==2.13.0"), "-c", FROM_TORCH)


@pytest.mark.installation
def test_the_lowest_versions_that_are_declared_do_every_job(wheel, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [
        *project["dependencies"],
        *(each for name in (*JOBS, "images", "tracing") for each in extras[name]),
    ]
    lowest = [each.replace(">=", "==") for each in declared if not each.startswith("asyncflow")]
    python = installed(tmp_path, sys.executable, wheel, *lowest)
    (tmp_path / "decoder.aft").write_text(DECODER)
    for job in (["-c", MAKE_MODEL], ["-c", DECODE_PICTURES], *JOBS.values()):
        run(tmp_path, python, *job)


@pytest.mark.installation
@pytest.mark.parametrize("extra", ["cuda", "cuda12"])
def test_a_cuda_extra_installs_alone_and_says_when_there_is_no_gpu(extra, wheel, tmp_path, monkeypatch):
    python = installed(tmp_path, sys.executable, f"{wheel}[{extra}]")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run(tmp_path, python, "-c", MAKE_MODEL + "assert af.devices() == ['cpu']")
    (message,) = run(tmp_path, python, *ON_A_GPU, exits=2).stderr.splitlines()
    assert "CUDA finds no GPU" in message


@pytest.mark.installation
def test_a_missing_extra_gives_the_command_that_adds_it(wheel, tmp_path):
    python = installed(tmp_path, sys.executable, wheel)
    run(tmp_path, python, "-c", MAKE_MODEL)
    (tmp_path / "decoder.aft").write_text(DECODER)
    decode = ["-m", "asyncflow", "run", "decoder.aft", "file=picture"]
    jobs = {name: JOBS[name] for name in ("onnx", "tensorflow", "serve", "batch")}
    jobs |= {"cuda": ON_A_GPU, "images": decode, "text": ["-m", "asyncflow", "inspect", JOBS["text"][-1]]}
    for extra, job in jobs.items():
        # Bytecode needs its codecs only once it runs.
        message = run(tmp_path, python, *job, exits=1 if extra == "images" else 2).stderr
        assert f'pip install ".[{extra}]"' in message
        assert "Traceback" not in message


def test_importing_the_package_loads_no_importer_server_or_compiler():
    loaded = run(ROOT, sys.executable, "-c", "import asyncflow, sys; print(*sys.modules)").stdout.split()
    heavy = ["llvmlite", "onnx", "google.protobuf", "grpc", "uvicorn", "pyarrow", "cupy", "trio"]
    heavy += ["asyncflow.importers", "asyncflow.serving", "asyncflow.batch"]
    assert sorted(set(heavy) & set(loaded)) == []
