"""ci-notify, against a webhook on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from results.building import result, write_run
from vhil.cli.main import main

SCRIPT = Path(__file__).parents[2] / "scripts" / "ci-notify"


@pytest.fixture
def webhook(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.texts, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def notify(webhook):
    address = f"http://127.0.0.1:{webhook.server_port}/hooks/s3cret"
    variables = os.environ | {"VHIL_CI_WEBHOOK": address, "no_proxy": "*"}
    return subprocess.run([sys.executable, SCRIPT], env=variables, capture_output=True, text=True)


def test_it_posts_on_the_nights_when_something_changed(webhook):
    counts = []
    for day, outcome in enumerate(["passed", "passed", "failed", "failed", "passed"], start=1):
        test = result("test[<!channel> ```]", outcome)
        write_run(Path(f"nights/{day}"), [test], started=f"2026-01-0{day}T01:00:00Z")
        main(["gate", f"nights/{day}", "--baseline", "nights"])

        assert notify(webhook).returncode == 0
        counts.append(len(webhook.texts))

    assert counts == [0, 0, 1, 1, 2]
    text = webhook.texts[0]["text"]
    assert "newly failing" in text
    assert "<!" not in text
    assert text.count("```") == 2


def test_no_verdict_is_news_and_a_refusal_keeps_the_address_secret(webhook):
    webhook.status = 403

    done = notify(webhook)

    assert "no verdict" in webhook.texts[0]["text"]
    assert (done.returncode, done.stderr.count("403"), "s3cret" in done.stderr) == (1, 1, False)
