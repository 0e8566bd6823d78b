import os
import shutil

import numpy as np
import pytest

import asyncflow as af
from asyncflow import bytecode
from asyncflow.bytecode import container
from tests.bytecode.programs import everything, held, holding, opened, sealed

FILE = bytecode.encode(everything())


def test_every_truncation_is_a_format_error():
    for length in range(len(FILE)):
        with pytest.raises(af.FormatError, match="cut short"):
            bytecode.decode(FILE[:length])


@pytest.mark.parametrize("bits", [0x01, 0x80, 0xFF])
def test_every_flipped_byte_is_a_format_error(bits):
    for at in range(len(FILE)):
        with pytest.raises(af.FormatError):
            bytecode.decode(FILE[:at] + bytes([FILE[at] ^ bits]) + FILE[at + 1 :])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (FILE + b"\n", "bytes after its end"),
        (b"<html>" * 20, "a web page"),
        (b"anything else" * 20, "not asyncflow bytecode"),
        (FILE[:-9], "cut short"),
    ],
    ids=["longer", "html", "other", "shorter"],
)
def test_an_error_names_the_file(tmp_path, content, reason):
    (tmp_path / "model.afb").write_bytes(content)
    with pytest.raises(af.FormatError, match=rf"model\.afb.*{reason}"):
        af.load(tmp_path / "model.afb")


def test_a_newer_major_version_is_refused(monkeypatch):
    monkeypatch.setattr(container, "MAJOR", 2)
    with pytest.raises(af.FormatError, match=r"version 2\.0.*Upgrade"):
        bytecode.decode(sealed(*opened(FILE)))


def test_a_newer_minor_version_loads_without_its_optional_sections(monkeypatch):
    monkeypatch.setattr(container, "MINOR", 9)
    program = bytecode.decode(sealed(*opened(FILE), extra=[("notes", False, b"\xc1 not even msgpack")]))
    assert bytecode.fingerprint(program) == bytecode.fingerprint(everything())
    with pytest.raises(af.FormatError, match=r"'notes'.*Upgrade"):
        bytecode.decode(sealed(*opened(FILE), extra=[("notes", True, b"")]))


@pytest.mark.parametrize("name", ["model.afb", "model.aft"])
def test_overwriting_a_loaded_file_leaves_the_module_alone(tmp_path, name):
    weights, path = np.arange(100_000, dtype=np.float32), tmp_path / name
    af.save(path, af.function(lambda x: x + weights).trace(af.Spec([], "float32")))
    function = af.load(path, jit=False)["main"]
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
        file.truncate(0)
    assert np.array_equal(function(np.float32(1)), weights + 1)


@pytest.mark.parametrize("name", ["model.afb", "model.aft"])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, name):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    bytecode.write(tmp_path / name, holding("old"))
    with pytest.raises(af.FormatError, match="can't hold a set"):
        bytecode.write(tmp_path / name, holding({1}))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(af.Error, match=f"{name}: No space left"):
        bytecode.write(tmp_path / name, holding("new"))
    assert os.listdir(tmp_path) == [name]
    assert held(bytecode.read(tmp_path / name)) == "old"


def test_saving_keeps_a_link_and_the_old_permissions(tmp_path):
    bytecode.write(tmp_path / "v1.afb", holding("old"))
    (tmp_path / "v1.afb").chmod(0o600)
    (tmp_path / "latest.afb").symlink_to("v1.afb")
    bytecode.write(tmp_path / "latest.afb", holding("new"))
    assert held(bytecode.read(tmp_path / "v1.afb")) == "new"
    assert (tmp_path / "v1.afb").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("name", "reason"), [("m.bin", "must end in .afb"), ("none/m.afb", "No such file")])
def test_a_wrong_path_is_an_error_that_names_it(tmp_path, name, reason):
    with pytest.raises(af.Error, match=f"{name}: .*{reason}"):
        bytecode.write(tmp_path / name, holding(1))


@pytest.mark.slow
def test_tensor_data_may_pass_4_gib(tmp_path):
    large = np.zeros(2**32 + 5, np.uint8)
    large[-1] = 7
    large.flags.writeable = False
    try:
        bytecode.write(tmp_path / "large.afb", holding((large, np.arange(3))))
        first, second = held(bytecode.read(tmp_path / "large.afb"))
    finally:
        shutil.rmtree(tmp_path)
    assert (len(first), first[-1], second.tolist()) == (2**32 + 5, 7, [0, 1, 2])
