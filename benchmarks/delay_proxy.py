"""Usage: delay_proxy.py PORT UPSTREAM_PORT SECONDS. Holds back each HTTP request, and relays bytes as they are."""

import contextlib
import socket
import sys
import threading
import time

METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")


def relay(source, target, delay):
    buffer = memoryview(bytearray(1 << 20))
    with contextlib.suppress(OSError):
        while count := source.recv_into(buffer):
            if delay and bytes(buffer[:8]).startswith(METHODS):
                time.sleep(delay)
            target.sendall(buffer[:count])
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", int(sys.argv[2])))
        for source, target, delay in [(client, server, float(sys.argv[3])), (server, client, 0)]:
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=relay, args=(source, target, delay), daemon=True).start()
