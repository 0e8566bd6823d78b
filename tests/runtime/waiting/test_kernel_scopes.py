"""Which code a kernel's name means."""

import gc
import pickle
import runpy
import sys
import weakref

import numpy as np
import pytest

import asyncflow as af
from asyncflow.runtime import KernelScope
from asyncflow.runtime.waiting.event_loops import run_blocking

KERNEL = """
import asyncflow as af
{top}
@af.op(returns=lambda x: x, {options})
def feature(x):
    {body}
"""


def write(path, body, top="", options=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(KERNEL.format(body=body, top=top, options=options))
    return path


@pytest.fixture
def model(tmp_path):
    with KernelScope().active():
        feature = af.op(returns=lambda x: x, name="feature")(lambda x: x)
        af.save(tmp_path / "f.afb", af.function(lambda x: feature(x)).trace(af.Spec([], "int64")))
    return tmp_path / "f.afb"


@pytest.fixture
def version(model):
    scopes = []

    def load(*sources):
        scopes.append(scope := KernelScope())
        for source in sources:
            scope.import_source(source)
        with scope.active():
            return af.load(model)["main"]

    yield load
    for scope in scopes:
        run_blocking(scope.close)


def test_each_version_keeps_the_file_as_it_was(tmp_path, version):
    functions = [version(write(tmp_path / "ops.py", f"return x * {n}")) for n in (2, 3)]
    assert [f(1) for f in functions] == [2, 3]
    assert not list(tmp_path.glob("__pycache__"))


@pytest.mark.parametrize(
    ("top", "body", "helper"),
    [
        ("import helpers", "return x * helpers.N", "helpers.py"),
        ("from helpers import N", "return x * N", "helpers/__init__.py"),
        ("", "import helpers; return x * helpers.N", "helpers.py"),
        ("", "from helpers import deep; return x * deep.N", "helpers/deep.py"),
        ("", "import helpers.deep; return x * helpers.deep.N", "helpers/deep.py"),
        ("import importlib; h = importlib.import_module('helpers')", "return x * h.N", "helpers.py"),
    ],
)
@pytest.mark.parametrize("folders", [("1", "2"), ("same", "same")])
def test_each_version_keeps_its_own_neighbours(tmp_path, version, top, body, helper, folders):
    functions = []
    for n, folder in zip((2, 3), folders):
        file = write(tmp_path / folder / "kernels.py", body, top)
        (file.parent / helper).parent.mkdir(exist_ok=True)
        (file.parent / helper).write_text(f"N = {n}")
        if "deep" in helper:
            (file.parent / "helpers/__init__.py").touch()
        functions.append(version(file))
    assert [f(1) for f in functions * 2] == [2, 3, 2, 3]


def test_a_version_unpickles_its_own_classes(tmp_path, version):
    functions = []
    for n in (2, 3):
        body = r"return x * pickle.loads(b'chelpers\nScaler\n.').N"
        file = write(tmp_path / str(n) / "kernels.py", body, "import pickle, helpers")
        file.with_name("helpers.py").write_text(f"class Scaler: N = {n}")
        functions.append(version(file))
    assert [f(1) for f in functions * 2] == [2, 3, 2, 3]


def test_a_version_cannot_import_anothers_module(tmp_path, version):
    first = write(tmp_path / "1/kernels.py", "return x", "import private_helpers")
    first.with_name("private_helpers.py").touch()
    version(first)
    with pytest.raises(af.Error, match=r"2/kernels\.py:3: ModuleNotFoundError"):
        version(write(tmp_path / "2/kernels.py", "return x", "import private_helpers"))


def test_a_module_by_name_is_fresh_and_an_installed_one_serves_every_scope(tmp_path, version, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "lib")
    (tmp_path / "lib/shop").mkdir(parents=True)
    (tmp_path / "lib/shop/__init__.py").touch()
    functions = []
    for n in (2, 3):
        write(tmp_path / "lib/shop/lookups.py", f"return x * {n}")
        functions.append(version("shop.lookups"))
    assert [f(1) for f in functions] == [2, 3]

    write(tmp_path / "lib/installed_lookups.py", "return x * 7")
    (tmp_path / "ops.py").write_text("import installed_lookups")
    assert [version(tmp_path / "ops.py")(1) for _ in range(2)] == [7, 7]
    del sys.modules["installed_lookups"]


def test_a_name_that_two_modules_define_is_an_error_only_when_a_file_asks(tmp_path, version, model):
    files = [write(tmp_path / f"{name}.py", f"return x * {n}") for name, n in (("prices", 2), ("ages", 3))]
    with pytest.raises(af.UnsupportedError, match=r"'feature'.*both .*prices\.py and .*ages\.py"):
        version(*files)(1)
    prices, _ = (runpy.run_path(str(file))["feature"] for file in files)
    assert af.function(lambda x: prices(x))(1) == 2
    with pytest.raises(af.UnsupportedError, match="both"):
        af.load(model)["main"](1)


def test_two_modules_that_use_one_factory_clash_too(tmp_path, version):
    (tmp_path / "factory.py").write_text(
        "import asyncflow as af\ndef make(n): af.op(returns=lambda x: x, name='feature')(lambda x: x * n)"
    )
    for name, n in (("a", 2), ("b", 3)):
        (tmp_path / f"{name}.py").write_text(f"import factory; factory.make({n})")
    with pytest.raises(af.UnsupportedError, match=r"a\.py and .*b\.py"):
        version(tmp_path / "a.py", tmp_path / "b.py")(1)


def test_a_notebook_cell_may_run_again(model):
    notebook = {"__name__": "__main__"}
    for n in (2, 3):
        exec(
            compile(KERNEL.format(body=f"return x * {n}", top="", options=""), f"<cell {n}>", "exec"),
            notebook,
        )
        assert af.load(model)["main"](1) == n


def test_a_branch_that_has_not_run_yet_is_bound_with_the_rest(tmp_path):
    def define(n):
        return af.op(returns=lambda x: x, name="late")(lambda x: x * n)

    late = define(2)
    f = af.function(lambda x: af.cond(x > 0, lambda: late(x), lambda: x)).trace(af.Spec([], "int64"))
    loaded = pickle.loads(pickle.dumps(f))
    assert loaded(np.int64(0)) == 0
    define(3)
    assert loaded(np.int64(1)) == 2


def test_models_that_import_the_same_file_share_its_limits(tmp_path):
    def limit(n):
        scope = KernelScope()
        scope.import_source(write(tmp_path / "ops.py", f"return x * {n}", options="limit=2"))
        run_blocking(scope.close)
        return next(iter(scope.candidates("feature").values())).limit

    first = limit(1)
    assert limit(1) is first
    assert limit(2) is not first


def test_a_closed_scope_is_freed_with_its_modules(tmp_path, model):
    scope = KernelScope()
    module = weakref.ref(scope.import_source(write(tmp_path / "freed.py", "return x")))
    with scope.active():
        af.load(model)["main"](1)
    assert list(scope.files) == [str(tmp_path / "freed.py")]
    run_blocking(scope.close)
    del scope
    gc.collect()
    gc.collect()
    assert module() is None


def test_an_object_that_only_claims_to_be_a_module_is_left_alone(tmp_path, version, monkeypatch):
    """As cffi's libraries do."""
    impostor = type("Lib", (), {"__slots__": (), "__class__": type(sys)})()
    monkeypatch.setitem(sys.modules, "impostor", impostor)
    assert version(write(tmp_path / "ops.py", "return x * 2"))(1) == 2
