"""HTTP as real clients speak it, byte for byte."""

import pytest

from tests.serving.daemons import connect, raw_post, read_to_end

PATH = b"/v1/models/add:predict"
CLOSE = b"Connection: close\r\n"
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


@pytest.mark.parametrize("headers", [b"", OFFER], ids=["plain", "offering HTTP 2"])
def test_pipelined_requests_are_answered_in_order(server, headers):
    requests = [raw_post(PATH, b'{"inputs": [%d]}' % x, headers) for x in (1, 2)]
    with connect(server) as connection:
        connection.sendall(b"".join(requests) + raw_post(PATH, b'{"inputs": [3]}', CLOSE))
        replies = read_to_end(connection).split(b"HTTP/1.1 200 OK")[1:]
    assert [each.partition(b"\r\n\r\n")[2] for each in replies] == [
        b'{"outputs":[%d]}' % y for y in (8, 9, 10)
    ]


@pytest.mark.parametrize("headers", [b"", OFFER], ids=["plain", "offering HTTP 2"])
def test_a_client_that_asks_first_is_told_to_continue(server, headers):
    body = b'{"inputs": [1]}'
    with connect(server) as connection:
        connection.sendall(raw_post(PATH, body, headers + b"Expect: 100-continue\r\n").removesuffix(body))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body + b"GET /v2 HTTP/1.0\r\n\r\n")
        assert b'{"outputs":[8]}' in read_to_end(connection)


@pytest.mark.parametrize("sent", [b"\x16\x03\x01\r\n\r\n", b"CONNECT / HTTP/1.1\r\n\r\n"])
def test_what_is_not_a_request_for_this_server_is_refused(server, sent):
    with connect(server) as connection:
        connection.sendall(sent)
        assert read_to_end(connection).startswith(b"HTTP/1.1 400")


def test_a_reply_larger_than_the_sockets_buffers_arrives_whole(server):
    assert server.predict("add", [10**17] * 300_000) == [10**17 + 7] * 300_000
