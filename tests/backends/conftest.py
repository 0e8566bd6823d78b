import random
import sys
import time
from contextlib import suppress

import pytest

import asyncflow as af
from asyncflow.backends import names
from asyncflow.backends.cuda import libraries
from asyncflow.backends.plans import Gemm
from asyncflow.backends.simulated import SimulatedDevice
from asyncflow.runtime.segments.offload import Collect
from tests.backends.cuda import cupy_double, kernel_checks
from tests.backends.present import DEVICES

# The double's devices outlive a test, as real ones do, and keep their kernels.
_DOUBLED_DRIVERS = {}


@pytest.fixture(params=DEVICES)
def kind(request):
    """Each kind of device, as the start of its names."""
    fixture, kind = {
        "stream": ("compiled_for_hopper", "stream"),
        "stream-delayed": ("delays", "stream"),
        "double": ("running_double", "cuda"),
    }.get(request.param, (None, request.param))
    if fixture is not None:
        request.getfixturevalue(fixture)
    return kind


@pytest.fixture
def device(kind):
    return f"{kind}:0"


@pytest.fixture
def effort(kind):
    """A GPU's code is checked on more cases, since those runs are rarer."""
    return 3 if kind == "cuda" else 1


@pytest.fixture
def second_device(kind):
    """Another of the same kind, if the machine has one."""
    with suppress(af.Error):
        return names.full_name(f"{kind}:1")
    return "stream:1"


@pytest.fixture
def delays(monkeypatch):
    schedule = random.Random(0)
    monkeypatch.setattr(
        SimulatedDevice, "before_work", lambda self: time.sleep(schedule.choice([0, 0, 1e-4, 1e-3]))
    )


@pytest.fixture
def compiled_for_hopper(monkeypatch):
    sources, compile_for_host = [], SimulatedDevice.compile

    def compile_for_both(self, plan, resident):
        def kernel_for(measure):
            launches = kernel_checks.launches_of(plan, measure)
            sources.extend(launch.source for launch in launches if launch is not Gemm)
            return compile_for_host(self, plan, resident)(measure)

        return kernel_for

    monkeypatch.setattr(SimulatedDevice, "compile", compile_for_both)
    yield
    kernel_checks.compile_for_hopper(sources)


@pytest.fixture
def double(monkeypatch):
    """Puts the double in CuPy's place, and gives its machine. Generated kernels launch, but don't run."""
    machine = cupy_double.machine

    def cubin(source, architecture, compile=libraries.cubin):
        code = source.encode() if machine.runs_kernels else compile(source, architecture)
        machine.sources[code] = source
        return code

    monkeypatch.setitem(sys.modules, "cupy", cupy_double.cupy)
    monkeypatch.setattr(libraries, "cubin", cubin)
    monkeypatch.setattr(
        libraries,
        "library",
        lambda name, real=libraries.library: cupy_double.cublas if name == "cublas" else real(name),
    )
    monkeypatch.setattr(names, "_drivers", _DOUBLED_DRIVERS)
    machine.calls.clear()
    yield machine
    for stream in [*machine.streams.values()]:
        stream.run()


@pytest.fixture
def running_double(double, monkeypatch):
    monkeypatch.setattr(double, "runs_kernels", True)
    return double


@pytest.fixture
def handed_back(monkeypatch):
    """The launches that the host had to run after all. Right answers prove little of a device if it did."""
    launches, on_host = [], Collect._on_host

    def noting(self, arguments, poll):
        launches.append(self.name)
        return on_host(self, arguments, poll)

    monkeypatch.setattr(Collect, "_on_host", noting)
    return launches
