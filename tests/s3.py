"""moto's S3 server on loopback, which a test can stall, kill and start again with its objects."""

import contextlib
import logging
import socket
import threading
import uuid

import pytest
from helpers import free_port


class Store:
    def __init__(self):
        moto = pytest.importorskip("moto.server")
        self._app, self.port = moto.DomainDispatcherApplication(moto.create_backend_app), free_port()
        self.bucket, self.holds, self.is_holding = f"b{uuid.uuid4().hex}", None, threading.Event()
        self._released, self._connections = threading.Event(), []
        self.refuses = None  # a function of the request
        self.url = f"s3://{self.bucket}/run"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.start()

    def start(self):
        from werkzeug.serving import make_server

        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def kill(self):
        """Refuses new connections, and cuts the open ones."""
        self._released.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _answer(self, request, respond):
        """An upload whose name has `holds` in it hangs, and never arrives."""
        self._connections.append(request["werkzeug.socket"])
        if self.holds and request["REQUEST_METHOD"] == "PUT" and self.holds in request["PATH_INFO"]:
            self.is_holding.set()
            self._released.wait()
            respond("503 Service Unavailable", [])
            return []
        if self.refuses and self.refuses(request):
            respond("403 Forbidden", [])
            return []
        return self._app(request, respond)
