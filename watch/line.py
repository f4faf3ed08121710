"""JSON messages over a stream socket, one a line."""

import json
import socket
from typing import Any

LONGEST_MESSAGE = 2**24


class Line:
    """It never reads past a message, so its socket can be handed to another process."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.closed = False  # by the other end, or for what that sent
        self._received = self._unsent = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: object) -> None:
        """What a socket that does not block cannot take now goes with the next message."""
        self._unsent += json.dumps(message).encode() + b"\n"
        try:
            while self._unsent:
                self._unsent = self._unsent[self.socket.send(self._unsent) :]
        except (BlockingIOError, TimeoutError):
            pass
        except OSError:  # `receive` finds that out, after the other end's last words
            self._unsent = b""

    def receive(self) -> dict[str, Any]:
        """Reads once. Empty unless that completes a message."""
        try:
            waiting = self.socket.recv(2**16, socket.MSG_PEEK)
            self._received += self.socket.recv(waiting.find(b"\n") + 1 or len(waiting))
            self.closed = not waiting or len(self._received) > LONGEST_MESSAGE
            if self._received.endswith(b"\n"):
                text, self._received = self._received, b""
                return {**json.loads(text)}
        except BlockingIOError:
            pass
        except (OSError, ValueError, TypeError, RecursionError) as error:
            self.closed = error.args != ("timed out",)  # the socket's own limit, unlike TCP's, leaves it usable
        return {}
