"""The socket, and uvicorn on it."""

import ipaddress
import socket

import uvicorn
from starlette.applications import Starlette

from t5_finetune.errors import UserError
from t5_finetune.serving.worker import Worker


def bound_socket(host: str, port: int, has_key: bool) -> socket.socket:
    """It does not listen yet, so callers are refused until the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host {host!r} is not an address: {error}") from None
    if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise UserError(
            f"Other machines can reach --host {host}, so it needs a key. Set T5_FINETUNE_API_KEY, or give "
            "--api-key-file."
        )
    bound = socket.socket(family, kind, protocol)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise UserError(f"Port {port} of {host} cannot be used: {error.strerror}. Give another --port.") from None
    return bound


class Server:
    def __init__(self, app: Starlette, worker: Worker, bound: socket.socket, most_connections: int) -> None:
        # An access log would hold whatever a client puts in a URL.
        config = uvicorn.Config(
            app, access_log=False, log_config=None, lifespan="off", ws="none", limit_concurrency=most_connections
        )
        self._uvicorn, self.worker, self._socket = uvicorn.Server(config), worker, bound
        host, port = bound.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        bound.listen(config.backlog)

    def run(self) -> None:
        """Until `stop` or, on the main thread, SIGTERM or Ctrl-C. The requests in hand are finished first."""
        self.worker.start()
        try:
            self._uvicorn.run([self._socket])
        finally:
            self.worker.stop()
            self._socket.close()

    def stop(self) -> None:
        """From any thread."""
        self._uvicorn.should_exit = True
