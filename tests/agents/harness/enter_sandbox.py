"""Runs first in a new network namespace: `enter_sandbox.py CHANNEL PORTS COMMAND...`.

It brings loopback up, listens on the comma-separated PORTS, and hands those sockets to the test through the
file descriptor CHANNEL. The test accepts their connections from outside. Then this process becomes COMMAND.
"""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

channel, ports, *command = sys.argv[1:]
with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
listeners = [socket.create_server(("127.0.0.1", int(port))) for port in ports.split(",")]
with socket.socket(fileno=int(channel)) as to_test:
    socket.send_fds(to_test, [b"."], [listener.fileno() for listener in listeners])
os.execvp(command[0], command)
