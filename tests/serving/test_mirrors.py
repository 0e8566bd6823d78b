"""Models behind a URL."""

import asyncio
import uuid

import fsspec
import pytest

import asyncflow as af
from asyncflow.serving import App
from asyncflow.serving.models.mirrors import Mirror
from tests.serving.apps import metric, outputs, predict, serving
from tests.serving.clocks import on_virtual_clock
from tests.serving.daemons import adder, daemon, eventually


def upload(system, path, function, tmp_path):
    af.save(tmp_path / "upload.afb", function)
    system.pipe_file(path, (tmp_path / "upload.afb").read_bytes())


@pytest.mark.parametrize("as_repository", [True, False])
@on_virtual_clock
async def test_only_served_versions_are_copied_and_an_outage_changes_nothing(
    tmp_path, as_repository, monkeypatch
):
    system, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4()}"
    mirror = Mirror(root if as_repository else f"{root}/m")

    def copied():
        return sorted(file.parent.name for file in mirror.root.rglob("model.afb"))

    async def answer_later():
        await asyncio.sleep(5)
        return await outputs(predict(client, [0]))

    for version in (1, 2):
        upload(system, f"{root}/m/{version}/model.afb", adder(version), tmp_path)
    async with serving(root if as_repository else {"m": f"{root}/m"}) as client:
        assert (await answer_later(), copied()) == ([[2]], ["2"])
        upload(system, f"{root}/m/3/model.afb", adder(3), tmp_path)
        assert (await answer_later(), copied()) == ([[3]], ["3"])
        upload(system, f"{root}/m/3/model.afb", adder(30), tmp_path)
        assert await answer_later() == [[30]]
        system.rm(f"{root}/m/3", recursive=True)
        assert await answer_later() == [[2]]
        with monkeypatch.context() as outage:
            outage.setattr(type(system), "find", None)
            assert await answer_later() == [[2]]
        system.rm(root, recursive=True)
        assert await answer_later() == [[2]]
        assert await metric(client, "asyncflow_loads_total") == 4


@on_virtual_clock
async def test_a_url_may_be_one_file(tmp_path):
    upload(fsspec.filesystem("memory"), url := f"memory://{uuid.uuid4()}/m.afb", adder(1), tmp_path)
    async with serving(url) as client:
        assert await outputs(predict(client, [0])) == [[1]]


def test_a_missing_driver_is_reported_at_once():
    with pytest.raises(af.Error, match=r"me:\*\*\*@models\?sig=\*\*\* .*Protocol not known"):
        App("nowhere://me:hush@models?sig=hush")


def test_model_base_path_in_an_s3_store(tmp_path, monkeypatch):
    from moto.server import ThreadedMotoServer

    store = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    try:
        url = "http://{}:{}".format(*store.get_host_and_port())
        names = {
            "ENDPOINT_URL": url,
            "ACCESS_KEY_ID": "a",
            "SECRET_ACCESS_KEY": "b",
            "EC2_METADATA_DISABLED": "true",
        }
        for name, value in names.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        system = fsspec.filesystem("s3", endpoint_url=url, skip_instance_cache=True)
        system.mkdir("bucket")
        system.call_s3("put_object", Bucket="bucket", Key="m/1/", Body=b"")
        upload(system, "bucket/m/1/model.afb", adder(1), tmp_path)
        upload(system, "bucket/m-other/9/model.afb", adder(9), tmp_path)
        with daemon("--model_name=m", "--model_base_path=s3://bucket/m/", "--poll-interval=0.1") as server:
            assert server.predict("m", [0]) == [1]
            upload(system, "bucket/m/2/model.afb", adder(2), tmp_path)
            eventually(lambda: server.predict("m", [0]) == [2])
    finally:
        store.stop()
