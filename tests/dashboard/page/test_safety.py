import http.client
import socket
from pathlib import Path

import psutil
import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from art_unsloth.dashboard import html, server
from art_unsloth.errors import InputError


def ask(dashboard, path="/", method="GET", **headers):
    connection = http.client.HTTPConnection(dashboard.url.removeprefix("http://"), timeout=30)
    connection.request(method, path, headers=headers)
    return connection.getresponse()


@pytest.mark.slow
def test_only_its_own_host_and_origin_are_answered(dashboard):
    assert ask(dashboard, Origin=dashboard.url).status == 200
    assert ask(dashboard, Host="localhost:9000").status == 200  # through an SSH tunnel
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "[", ""):
        assert ask(dashboard, Host=host).status == 403
    for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
        assert ask(dashboard, "/gradio_api/component_server/", "POST", Origin=origin).status == 403


@pytest.mark.slow
def test_no_file_is_served_taken_or_proxied(dashboard):
    file = dashboard.runs / ".dashboard" / "cached.txt"  # which Gradio itself would serve
    file.parent.mkdir(exist_ok=True)
    file.write_text("private")
    for method, path in [
        ("GET", f"/gradio_api/file={file}"),
        ("GET", f"/gradio_api/proxy={dashboard.url}/config"),
        ("GET", f"/static/..%2F..%2F..%2F{file}"),
        ("POST", "/gradio_api/upload"),
    ]:
        response = ask(dashboard, path, method)
        assert (response.status, b"no such page" in response.read()) == (404, True), path


@pytest.mark.slow
def test_the_page_is_kept_to_itself(dashboard):
    response = ask(dashboard)
    assert "default-src 'self'" in response.headers["content-security-policy"]
    assert b'"analytics_enabled":false' in response.read()
    listening = [c.laddr.ip for c in psutil.Process(dashboard.process.pid).net_connections()]
    assert set(listening) == {"127.0.0.1"}


def test_any_other_host_asks_for_the_login_on_every_route(monkeypatch):
    monkeypatch.delenv(server.PASSWORD_VARIABLE, raising=False)
    assert server.password_for("127.0.0.1") is server.password_for("::1") is None
    password = server.password_for("0.0.0.0")
    assert password != server.password_for("0.0.0.0")
    client = TestClient(
        server.PageGuard(PlainTextResponse("page"), "0.0.0.0", password)
    )  # no socket
    for path in ("/", "/gradio_api/component_server/", "/upload", "/download", "/metrics.csv"):
        assert client.get(path).status_code == 401
        assert client.get(path, auth=(server.USER, "wrong")).status_code == 401
        assert client.get(path, auth=(server.USER, password)).text == "page"
    foreign = {"origin": "http://other.test"}
    assert client.get("/", auth=(server.USER, password), headers=foreign).status_code == 403


def test_the_password_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv(server.PASSWORD_VARIABLE, "chosen")
    assert server.password_for("0.0.0.0") == server.password_for("localhost") == "chosen"
    monkeypatch.setenv(server.PASSWORD_VARIABLE, "")
    assert server.password_for("0.0.0.0")


@pytest.mark.slow
def test_a_taken_port_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        server.serve("127.0.0.1", taken.getsockname()[1], Path(), Path())


def test_text_is_escaped_once_and_loses_its_keys():
    cell = html.table(["<b>"], [[html.badge("<i>${1} http://me:secret@host")]])
    assert "&lt;b&gt;" in cell and '<span class="badge plain">&lt;i&gt;' in cell
    assert "${" not in cell and "secret" not in cell
