"""TLS over lines of text, for srun, which carries a task's standard streams in the clear.

The key exchange is anonymous: it is Slurm that decides who is at the other end of the streams.
"""

from __future__ import annotations

import base64
import contextlib
import ssl
import threading

MARK = b"@nbdist-sealed "


class Seal:
    """One end of the connection. Whoever calls `wrap` must write the results in the order of the calls."""

    def __init__(self, server: bool) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        context.maximum_version = ssl.TLSVersion.TLSv1_2  # the last that works without a certificate
        context.set_ciphers("AECDH-AES256-SHA:@SECLEVEL=0")
        self.ready = False
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=server)
        self._lock = threading.Lock()
        self._unread = bytearray()

    def greet(self) -> bytes:
        """Return the handshake's next step, to be written. Call it first, and after each `unwrap` until `ready`."""
        with self._lock:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                self.ready = True
            return self._take_line()

    def wrap(self, lines: bytes) -> bytes:
        with self._lock:
            self._tls.write(lines)
            return self._take_line()

    def unwrap(self, line: bytes) -> list[bytes]:
        """Return the lines inside. Foreign text holds none; a line that was tampered with raises."""
        _, mark, body = line.partition(MARK)
        with self._lock:
            if mark and body.endswith(b"\n"):
                self._incoming.write(base64.b64decode(body))
            with contextlib.suppress(ssl.SSLWantReadError):
                while self.ready and (data := self._tls.read(1 << 16)):
                    self._unread += data
            *lines, self._unread = self._unread.split(b"\n")
        return [bytes(inner) + b"\n" for inner in lines]

    def _take_line(self) -> bytes:
        data = self._outgoing.read()
        return MARK + base64.b64encode(data) + b"\n" if data else b""
