"""FaultServer, checked with plain httpx and raw sockets so that no connector code is trusted."""

import math

import httpx
import pytest
import trio

from agentlab.testing.fault_server import FaultServer, Reply


@pytest.fixture
async def client(fault_server):
    async with httpx.AsyncClient(
        base_url=fault_server.url, trust_env=False, verify=False, timeout=None
    ) as client:
        yield client


async def send_raw(server, data=b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"):
    stream = await trio.open_tcp_stream("127.0.0.1", httpx.URL(server.url).port)
    await stream.send_all(data)
    return stream


async def receive_until(stream, ending):
    received = b""
    while not received.endswith(ending):
        data = await stream.receive_some()
        assert data
        received += data
    return received


async def test_a_script_plays_in_order_and_repeats_its_last_step(fault_server, client):
    fault_server.script("/a", 503, 429, Reply(json={"ok": True}))
    responses = [await client.get("/a") for _ in range(4)]
    assert [response.status_code for response in responses] == [503, 429, 200, 200]
    assert responses[-1].json() == {"ok": True}
    assert (await client.get("/other")).status_code == 404
    assert fault_server.total_connections == 1


async def test_the_most_specific_script_answers(fault_server, client):
    fault_server.script("*", 202)
    fault_server.script("/a", 200)
    fault_server.script("/a", 201, method="post")
    responses = [await client.post("/a"), await client.get("/a"), await client.get("/b")]
    assert [response.status_code for response in responses] == [201, 200, 202]


async def test_requests_are_recorded_and_shown_to_functions(fault_server, client):
    async def echo(request):
        return Reply(body=request.body)

    fault_server.script("/a%20b", echo, lambda request: Reply(body=request.method))
    response = await client.put("/a b?x=1", json=[1], headers=[("X-A", "1"), ("X-A", "2")])
    assert response.json() == [1]
    assert (await client.delete("/a b")).text == "DELETE"
    first = fault_server.requests[0]
    assert (first.method, first.path, first.query, first.json()) == ("PUT", "/a%20b", "x=1", [1])
    assert first.headers["x-a"] == "1, 2"
    assert first.complete


async def test_an_unfinished_request_is_recorded_as_such(fault_server):
    head = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n"
    await (await send_raw(fault_server, head + b"abc")).aclose()
    await fault_server.wait_for_requests()
    assert [(r.body, r.complete) for r in fault_server.requests] == [(b"abc", False)]


async def test_delay_and_drip_wait_for_their_events(fault_server):
    headers, rest = trio.Event(), trio.Event()
    fault_server.script("/", Reply(body=b"<>", delay=headers, drip=rest))
    async with await send_raw(fault_server) as stream:
        await fault_server.wait_for_requests()
        await trio.testing.wait_all_tasks_blocked()
        assert not stream.socket.is_readable()
        headers.set()
        await receive_until(stream, b"<")
        await trio.testing.wait_all_tasks_blocked()
        assert not stream.socket.is_readable()
        rest.set()
        assert await stream.receive_some() == b">"


@pytest.mark.parametrize("reset", ["headers", "body"])
async def test_a_reset_is_a_real_one(fault_server, reset):
    cut = trio.Event()
    fault_server.script("/", Reply(body=b"abcd", drip=cut, reset=reset))
    async with await send_raw(fault_server) as stream:
        if reset == "body":
            await receive_until(stream, b"\r\n\r\nab")
            cut.set()
        with pytest.raises(trio.BrokenResourceError) as caught:
            await stream.receive_some()
    assert isinstance(caught.value.__cause__, ConnectionResetError)


async def test_a_hang_up_is_noticed_during_a_pause(fault_server):
    fault_server.script("/", Reply(delay=math.inf))
    async with await send_raw(fault_server):
        await fault_server.wait_for_requests()
        assert fault_server.open_connections == 1
    await fault_server.wait_until_disconnected()
    assert fault_server.open_connections == 0


async def test_bodies_follow_the_rules_of_http(fault_server, client):
    fault_server.script("/", Reply(body=[b"a", b"", b"b"]))
    assert (await client.head("/")).content == b""
    assert (await client.get("/")).content == b"ab"


async def test_the_blocks_exception_comes_out_as_itself():
    with pytest.raises(KeyError):
        async with FaultServer():
            raise KeyError


async def test_a_cancel_around_the_block_closes_its_connections():
    with trio.CancelScope() as scope:
        async with FaultServer() as server:
            server.script("/", Reply(delay=math.inf))
            stream = await send_raw(server)
            await server.wait_for_requests()
            scope.cancel()
            await trio.sleep_forever()
    async with stream:
        assert scope.cancelled_caught
        assert await stream.receive_some() == b""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"status": 99}, "status"),
        ({"reset": True}, "reset must be"),
        ({"reset": "body"}, "needs a body"),
        ({"body": b"x", "json": 1}, "not both"),
        ({"body": {"a": 1}}, "json="),
        ({"delay": -1}, "pause"),
        ({"headers": {"a": "b\n"}}, "valid HTTP"),
    ],
)
def test_a_bad_reply_is_refused_where_it_is_written(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Reply(**options)
