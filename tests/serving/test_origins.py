"""A web page can't call a local server."""

import pytest

from asyncflow.serving.refusals import Refusal
from asyncflow.serving.transport.origins import Origins
from tests.serving.apps import serving, under_asyncio
from tests.serving.daemons import adder


@pytest.mark.parametrize(
    ("host", "origin", "is_allowed"),
    [
        ("localhost:8501", None, True),
        ("127.0.0.1:8501", "http://127.0.0.1:8501", True),
        ("[::1]:8501", None, True),
        ("LOCALHOST.", None, True),
        (None, None, True),
        ("Proxy.example:443", "https://proxy.example", True),
        ("127.0.0.1:8501", "https://proxy.example", True),
        ("page.invalid:8501", None, False),
        ("page.invalid:8501", "http://page.invalid:8501", False),
        ("localhost.page.invalid", None, False),
        ("[", None, False),
        ("localhost:8501", "http://page.invalid", False),
        ("localhost:8501", "http://localhost:3000", False),
        ("localhost:8501", "null", False),
        (None, "null", False),
    ],
)
def test_hosts_and_origins_on_loopback(host, origin, is_allowed):
    headers = {name: value.encode() for name, value in ((b"host", host), (b"origin", origin)) if value}
    try:
        Origins(["proxy.example"], cors=False, checks_host=True).require_own(headers)
    except Refusal as refusal:
        assert not is_allowed and refusal.status == 403
    else:
        assert is_allowed


def test_the_daemon_checks_both(server):
    for headers, status in (
        ({"host": "page.invalid"}, 403),
        ({"origin": "http://page.invalid"}, 403),
        ({"origin": server.url}, 200),
    ):
        assert (
            server.http.post("/v1/models/add:predict", json={"inputs": [1]}, headers=headers).status_code
            == status
        )


@pytest.mark.parametrize(("cors", "status"), [(False, 403), (True, 200)])
@under_asyncio
async def test_cors_lets_other_origins_in(cors, status):
    async with serving({"m": adder(1)}, cors=cors) as client:
        headers = {"origin": "https://page.invalid"}
        assert (
            await client.post("/v1/models/m:predict", json={"inputs": [1]}, headers=headers)
        ).status_code == status
