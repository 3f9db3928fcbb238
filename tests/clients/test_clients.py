"""What the judge, the proposer and vLLM share: waits, kept connections and limits."""

import subprocess
import sys
import threading
import time
from contextlib import closing
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from etude import EtudeError
from etude.clients import connections
from etude.clients.retries import retry_after
from etude.engines.vllm import client as vllm

NOW = 1_800_000_000


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.ports.append(self.client_address[1])
        status, headers, chunks = self.server.answer()
        self.send_response(status)
        for header in (*headers.items(), ("Transfer-Encoding", "chunked")):
            self.send_header(*header)
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 1024)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ports, server.url, server.handle_error = [], f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "3"}, 3),
        ({"Retry-After": "3.5"}, 3.5),
        ({"retry-after-ms": "2500", "Retry-After": "3"}, 2.5),
        ({"retry-after-ms": "soon", "Retry-After": "3"}, 3),
        ({"Retry-After": formatdate(NOW + 90, usegmt=True)}, 90),
        ({"Retry-After": time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(NOW + 90))}, 90),
        ({"Retry-After": time.asctime(time.gmtime(NOW + 90))}, 90),
        *(({"Retry-After": value}, 0) for value in (formatdate(NOW - 9, usegmt=True), "-1", "nan", "inf", "", "soon")),
        (None, 0),
    ],
)
def test_retry_after_is_read_in_each_form(monkeypatch, headers, seconds):
    monkeypatch.setattr("time.time", lambda: NOW)
    assert retry_after(SimpleNamespace(response=SimpleNamespace(headers=headers))) == seconds


def test_a_long_wait_is_obeyed_and_one_of_hours_stops_the_run(server, monkeypatch):
    waits, asked = [], ["300", "7200"]
    monkeypatch.setattr("time.sleep", waits.append)
    server.answer = lambda: (429, {"Retry-After": asked.pop(0)}, [])
    with pytest.raises(EtudeError, match=r"in 2 tries .*a wait of 7,200 s"):
        vllm.Client(server.url, 5, 9, tell=print).get("/")
    assert waits == [300]


@pytest.mark.parametrize(("in_flight", "files"), [(4, 1024), (1024, 16)])
def test_connections_are_kept_and_bounded_across_callers(server, monkeypatch, in_flight, files):
    monkeypatch.setattr(vllm, "IN_FLIGHT", in_flight)
    monkeypatch.setattr("etude.clients.client.raise_file_limit", lambda: files)
    monkeypatch.setattr(connections, "KEEP_ALIVE_SECONDS", 60)
    server.answer = lambda: (200, {}, [b"1"])
    with closing(vllm.Client(server.url, 30, 0)) as client:
        ask = (lambda _: client.request("/", None), range(8), print)
        callers = [threading.Thread(target=client.each, args=ask) for _ in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, callers))
    assert len(server.ports) == 24
    assert len(set(server.ports)) <= 4


@pytest.mark.parametrize(("chunk", "timeout", "message"), [(b"\n", 0.2, "engine.timeout"), (b"x" * 99999, 30, "MiB")])
def test_a_reply_without_end_is_given_up(server, monkeypatch, chunk, timeout, message):
    monkeypatch.setattr(connections, "MAX_REPLY_BYTES", 1 << 20)
    server.answer = lambda: (200, {}, iter(lambda: chunk, None))
    with pytest.raises(EtudeError, match=message):
        vllm.Client(server.url, timeout, 0).get("/")


def test_light_commands_do_not_import_openai():
    code = "import sys, etude.cli, etude.jobs.inspection; sys.exit('openai' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
