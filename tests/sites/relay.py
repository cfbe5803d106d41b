"""A router between the sites and their coordinator, whose line can be cut."""

import contextlib
import math
import socket
import threading
import time

from tests.sites.fleet import free_port


class Relay:
    """Forwards `port` of this machine to its port `target`."""

    def __init__(self, port, bytes_per_second=math.inf):
        """The limit is for what each connection sends to the target."""
        self.target, self._is_cut, self._open = free_port(), False, []
        self._bytes_per_second = bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", port))
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self):
        self._is_cut = True
        while self._open:
            with contextlib.suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._is_cut = False

    def _admits(self, connection):
        return True

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.socket()
                if (
                    self._is_cut
                    or not self._admits(near)
                    or far.connect_ex(("127.0.0.1", self.target))
                ):
                    near.close()
                    far.close()
                    continue
                self._open += [near, far]
                for ends in ((near, far, self._bytes_per_second), (far, near, math.inf)):
                    threading.Thread(target=_forward, args=ends, daemon=True).start()


class Proxy(Relay):
    """An HTTP or SOCKS5 proxy on a free port. Whatever it is asked for, it connects to `target`."""

    def __init__(self, target, refuses=False):
        self.port, self.asked, self._refuses = free_port(), [], refuses
        super().__init__(self.port)
        self.target = target

    def _admits(self, connection):
        self.asked.append(request := connection.recv(2**12))
        if request.startswith(b"CONNECT"):
            status = b"403 Forbidden" if self._refuses else b"200 OK"
            connection.sendall(b"HTTP/1.1 " + status + b"\r\n\r\n")
        else:
            connection.sendall(b"\x05\x00")
            connection.recv(2**12)
            connection.sendall(bytes([5, 2 * self._refuses, 0, 1, 0, 0, 0, 0, 0, 0]))
        return not self._refuses


def _forward(source, sink, bytes_per_second):
    with contextlib.suppress(OSError):
        while chunk := source.recv(2**16):
            time.sleep(len(chunk) / bytes_per_second)
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)
