"""A real redis-server on a free loopback port."""

import contextlib
import shutil
import signal
import socket
import subprocess
import time

import pytest


class RedisServer:
    """It saves only on `stop` or the command SAVE, and starts from what it last saved."""

    def __init__(self, folder):
        if not shutil.which("redis-server"):
            pytest.fail("this test needs redis-server: sudo apt-get install redis-server, or brew install redis")
        self.folder, self.password = folder, None
        for _ in range(5):  # another process may take the port first
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self.port = probe.getsockname()[1]
            if self._launch():
                return
        pytest.fail(self._log())

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def call(self, *words):
        """Runs one command, through redis-py."""
        import redis

        connection = redis.Connection(host="127.0.0.1", port=self.port, password=self.password, protocol=2)
        try:
            connection.send_command(*words)
            return connection.read_response()
        finally:
            connection.disconnect()

    def start(self, *options):
        assert self._launch(*options), self._log()

    def stop(self):
        self.call("SAVE")
        self.kill()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def restart(self, *options):
        """Loses whatever was not saved."""
        self.kill()
        self.start(*options)

    @contextlib.contextmanager
    def paused(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _launch(self, *options):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *options]
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            if "ready to accept connections" in self._log().lower():
                return True
            time.sleep(0.005)
        self.kill()
        return False

    def _log(self):
        return (self.folder / "log").read_text()
