"""A small W&B server on loopback, and a reader of the files that the real client writes."""

import atexit
import gzip
import json
import multiprocessing
import os
import re
import runpy
import struct
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from trainer.tracking.tracker import RunInfo

KEY = "0123456789abcdef" * 2 + "01234567"


@dataclass
class Run:
    """What W&B knows of one run, from a file or from the server."""

    fields: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    axes: dict = field(default_factory=dict)
    artifacts: list = field(default_factory=list)
    exit_code: int | None = None
    is_preempting: bool = False

    def series(self, name):
        return [(row["step"], row[name]) for row in self.history if name in row]


def read_offline(folder):
    """The runs that the client recorded under a run folder, oldest first."""
    return [_read_run(file) for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]


def _read_run(file):
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    run = Run()
    for record in map(Record.FromString, _leveldb_records(file.read_bytes())):
        match record.WhichOneof("record_type"):
            case "run":
                run.fields = {described.name: value for described, value in record.run.ListFields()}
                run.config |= values(record.run.config.update)
            case "config":
                run.config |= values(record.config.update)
            case "history":
                run.history.append(values(record.history.item))
            case "summary":
                run.summary |= values(record.summary.update)
            case "metric":
                run.axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
            case "artifact":
                run.artifacts.append(record.artifact)
            case "preempting":
                run.is_preempting = True
            case "exit":
                run.exit_code = record.exit.exit_code
    return run


def _leveldb_records(data):
    """LevelDB's log format: blocks of 32 KiB, holding chunks with 7-byte headers."""
    position, pending = 7, b""  # after W&B's own file header
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last chunk
            yield pending
            pending = b""


class StandIn(ThreadingHTTPServer):
    """Set `fault` to an HTTP status, or to "hang", and every request from then on meets it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.uploads, self.views, self.requests = {}, {}, [], []
        self.committed = []
        self.fault = None
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that give up hang up."""

    def isolate(self, monkeypatch, home):
        """Make this the only server that the client knows, and hide the developer's own login."""
        for name in list(os.environ):
            if name.startswith(("WANDB_", "XDG_", "KUBERNETES_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        home.mkdir()
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("NETRC", str(home / ".netrc"))
        monkeypatch.setenv("WANDB_BASE_URL", self.url)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", self.url)

    def graphql(self, operation, variables):
        upload = {"uploadUrl": f"{self.url}/upload/manifest", "uploadHeaders": []}
        match operation:
            case "UpsertBucket":
                return self._upsert_run(variables)
            case "RunResumeStatus":
                return self._resume_status(variables)
            case "RunStoppedStatus":
                return {"project": {"run": {"stopped": False}}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
                return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": None}
            case "CreateArtifact":
                name = variables["input"]["artifactCollectionName"]
                return {"createArtifact": {"artifact": {"id": name, "state": "PENDING", "artifactSequence": {}}}}
            case "CreateArtifactManifest" | "UpdateArtifactManifest":
                return {operation[0].lower() + operation[1:]: {"artifactManifest": {"id": "m", "file": upload}}}
            case "CreateArtifactFiles":
                edges = [
                    {
                        "node": {
                            **upload,
                            "uploadUrl": f"{self.url}/upload/{file['name']}",
                            "artifact": {"id": "a"},
                        }
                    }
                    for file in variables["input"]["artifactFiles"]
                ]
                return {"createArtifactFiles": {"files": {"edges": edges}}}
            case "CommitArtifact":
                self.committed.append(variables["artifactID"])
                return {"commitArtifact": {"artifact": {"id": variables["artifactID"], "digest": ""}}}
            case "UpsertView2":
                self.views.append(variables)
                return {"upsertView": {"view": {"id": "view", "name": variables["name"]}, "inserted": True}}
        viewer = {"id": "user", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def _upsert_run(self, variables):
        name = variables.get("name") or variables["id"]
        run = self.runs.setdefault(name, Run())
        run.fields |= {key: value for key, value in variables.items() if value}
        if variables.get("config"):
            run.config = {key: entry["value"] for key, entry in json.loads(variables["config"]).items()}
        bucket = {
            "id": name,
            "name": name,
            "displayName": run.fields.get("displayName"),
            "sweepName": run.fields.get("sweep"),
            "project": {"name": run.fields["project"], "entity": {"name": run.fields.get("entity", "team")}},
            "historyLineCount": len(run.history),
        }
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def _resume_status(self, variables):
        if (run := self.runs.get(variables["name"])) is None:
            return {"model": {"bucket": None}}
        bucket = {
            "id": variables["name"],
            "name": variables["name"],
            "config": run.fields["config"],
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }
        return {"model": {"bucket": bucket}}

    def file_stream(self, name, body):
        run, files = self.runs[name], body.get("files", {})
        if chunk := files.get("wandb-history.jsonl"):
            # Lines are written at their offset, so a client that resumes wrongly overwrites history.
            rows = [json.loads(line) for line in chunk["content"]]
            run.history[chunk["offset"] : chunk["offset"] + len(rows)] = rows
        if chunk := files.get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        if body.get("complete"):
            run.exit_code = body["exitcode"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        server.requests.append((self.path, body))
        answer = {}
        if server.fault == "hang":
            server.closing.wait()
        elif server.fault:
            answer = {"error": "the stand-in refuses"}
        elif self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
            answer = {"data": server.graphql(operation, request.get("variables"))}
        elif self.path.endswith("/file_stream"):
            server.file_stream(self.path.split("/")[-2], json.loads(body))
        else:
            server.uploads[self.path.removeprefix("/upload/")] = body
        payload = json.dumps(answer).encode()
        self.send_response(server.fault if isinstance(server.fault, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_PUT = do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """The stand-in, with nobody logged in."""
    with StandIn() as standin:
        standin.isolate(monkeypatch, tmp_path / "home")
        monkeypatch.chdir(tmp_path)
        yield standin


class ForkedHere:
    """Popen for a Python command, forked from this process so that all commands share one import of wandb."""

    impatient_with = None  # the id of a process whose time runs out at once

    def __init__(self, command, **options):
        import wandb.apis.public  # noqa: F401

        words = [str(word) for word in command[1:] if word != "-P"]
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(words,), kwargs=options)
        self._process.start()
        self.kill = self._process.kill

    @staticmethod
    def _run(words, env, stdin=None, stdout=None, stderr=None, start_new_session=False):
        if start_new_session:
            os.setsid()
        for number, (name, file) in enumerate({"stdin": stdin, "stdout": stdout, "stderr": stderr}.items()):
            os.dup2(file.fileno() if file else number, number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))
        os.environ.clear()
        os.environ.update(env)
        atexit._clear()
        try:
            sys.argv = words[1:] if words[0] == "-m" else words
            (runpy.run_module if words[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")
        finally:
            atexit._run_exitfuncs()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        deadline = time.monotonic() + (0 if timeout and self._process.pid == self.impatient_with else timeout or 0)
        while self.poll() is None:  # not join(), which would wait for the process's children too
            if timeout is not None and time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("forked", timeout)
            time.sleep(0.01)
        return self.poll()


@pytest.fixture
def forked_clients(monkeypatch):
    """The tracker's side processes are forked. The tests that start a trainer start them as users do."""
    module = SimpleNamespace(Popen=ForkedHere, TimeoutExpired=subprocess.TimeoutExpired)
    monkeypatch.setattr("trainer.tracking.wandb.subprocess", module)


def run_info(folder, **changes):
    headline = {"effective_batch_size": 512, "lr": 0.02, "world_size": 1, "parameters": 10}
    facts = {"name": "run", "group": None, "config": {}, "headline": headline, "resumed": False, "say": print}
    return RunInfo(folder=folder, **facts | {"step": 0, "evaluated_step": -1, "max_steps": 10} | changes)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
