"""What goes on the wire, and what is refused before anything does."""

import math
import pickle

import pytest
import trio

from agentlab.connectors import Connector, ConnectorError, ConnectorTimeout, OAuth2


@pytest.mark.parametrize(
    ("path", "params", "target"),
    [
        ("/orders", None, "/v1/orders?"),
        ("orders/a:b", None, "/v1/orders/a:b?"),
        ("", {"a": [1, 2], "b": True}, "/v1?a=1&a=2&b=true"),
        ("/é x?keep=../%20", {"q": "&"}, "/v1/%C3%A9%20x?keep=../%20&q=%26"),
        ("/group%2Fproject/...", None, "/v1/group%2Fproject/...?"),
    ],
)
async def test_the_path_is_appended_to_the_base_url(fault_server, path, params, target):
    async with Connector("crm", f"{fault_server.url}/v1/") as crm:
        await crm.request("get", path, params=params)
    [request] = fault_server.requests
    assert (request.method, f"{request.path}?{request.query}") == ("GET", target)


@pytest.mark.parametrize(
    ("options", "content_type", "body"),
    [
        ({}, None, b""),
        ({"json": {"a": False}}, "application/json", b'{"a":false}'),
        ({"json": [], "headers": {"Content-Type": "x/y"}}, "x/y", b"[]"),
        ({"data": {"a": "b c"}}, "application/x-www-form-urlencoded", b"a=b+c"),
        ({"content": "é"}, None, "é".encode()),
    ],
)
async def test_bodies_are_encoded(fault_server, crm, options, content_type, body):
    await crm.request("POST", "/", **options)
    [request] = fault_server.requests
    assert (request.headers.get("content-type"), request.body) == (content_type, body)
    assert request.headers["content-length"] == str(len(body))


@pytest.mark.parametrize(
    ("last", "length", "message"),
    [
        (b"too long", "3", "does not match its Content-Length"),
        (b"", "3", "does not match its Content-Length"),
        ("text", "5", "yielded str"),
        (None, "5", "raised OSError"),
    ],
)
async def test_a_faulty_upload_is_a_connector_error(crm, last, length, message):
    async def chunks():
        yield b"a"
        if last is None:
            raise OSError
        yield last

    with pytest.raises(ConnectorError, match=message):
        await crm.request("PUT", "/", content=chunks(), headers={"Content-Length": length})
    assert crm.statistics().in_use == 0


async def test_an_uploads_failed_clean_up_does_not_hide_how_the_request_ended(crm, caplog):
    async def chunks():
        try:
            yield "not bytes"
        finally:
            raise OSError("hunter2")

    with pytest.raises(ConnectorError, match="yielded str") as caught:
        await crm.request("PUT", "/", content=chunks())
    assert caught.value.may_have_applied
    assert "clean-up raised OSError" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"path": path}, "segment") for path in ("/a/../b", "..", "/%2e%2E/", "/a\\..", "/..;x")],
        ({"path": "//a"}, "'//'"),
        ({"path": "/a\nb"}, "control character"),
        ({"path": "/\ud800"}, "not a valid"),
        ({"path": "file:///a"}, "not a valid"),
        ({"path": None}, "path must be a str"),
        ({"method": "GET /"}, "HTTP method"),
        ({"method": "connect"}, "CONNECT"),
        ({"headers": {"Host": "a"}}, "cannot be set"),
        ({"headers": {"A": "b\r\nC: d"}}, "no newline"),
        ({"headers": {"A": 1}}, "must be a str"),
        ({"params": {"a": {"b": 1}}}, "not a scalar"),
        ({"params": {"a": "b" * 70_000}}, "65,536"),
        ({"json": 1, "content": b"1"}, "only one of"),
        ({"json": math.nan}, "not JSON compliant"),
        ({"content": [b"a"]}, "async iterable"),
        ({"timeout": -1}, "zero or more"),
        ({"timeout": math.nan}, "zero or more"),
        ({"timeout": "1"}, "number of seconds"),
        ({"timeout_scope": "all"}, "'headers' or 'operation'"),
        ({"retry_policy": None}, "'legacy' or 'safe'"),
        ({"skip_retry": "no"}, "True or False"),
        ({"max_retries": 1.5}, "integer"),
        ({"retries": 1}, "unknown option 'retries'"),
        ({"account": None}, "account must be a str"),
        ({"signal": trio.Event()}, "agentlab.Signal"),
    ],
)
async def test_a_bad_request_names_its_fault_and_sends_nothing(fault_server, crm, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        await crm.request(**{"method": "GET", "path": "/", **options})
    assert fault_server.total_connections == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": ""}, "name must not be empty"),
        ({"base_url": "127.0.0.1"}, "base_url is not a valid"),
        ({"base_url": "http://127.0.0.1:99999"}, "base_url is not a valid"),
        ({"base_url": "http://127.0.0.1/?a"}, "query"),
        ({"max_connections": 0}, "at least 1"),
        ({"ssl_context": False}, "SSLContext"),
        ({"json": 1}, "unknown option 'json'"),
    ],
)
def test_a_bad_connector_names_its_fault(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Connector(**{"name": "crm", "base_url": "http://127.0.0.1", **options})


def test_oauth2_needs_a_grant():
    with pytest.raises(ValueError, match="client_secret, a refresh_token or both"):
        OAuth2("http://127.0.0.1", client_id="app")


async def test_a_connector_is_entered_once_and_lets_exceptions_through(fault_server):
    crm = Connector("crm", fault_server.url)
    with pytest.raises(RuntimeError, match="async with"):
        await crm.request("GET", "/")
    with pytest.raises(KeyError):
        async with crm:
            raise KeyError
    with pytest.raises(RuntimeError, match="only once"):
        await crm.__aenter__()


def test_errors_can_be_pickled():
    error = pickle.loads(pickle.dumps(ConnectorTimeout("late", may_have_applied=False)))
    assert (type(error), str(error), error.may_have_applied) == (ConnectorTimeout, "late", False)
