"""Logs each address that this process uses, and blocks outside ones."""

import os
import sys

LOCAL = {None, "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1"}


def watch(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if host not in LOCAL:
        note(f"outside {event} {host} {sys.argv[0]}")
        raise OSError(f"the test blocks {host}")


def note(line):
    with open(os.environ["NETWORK_LOG"], "a") as log:  # noqa: PTH123
        print(line, file=log)


note("watching " + " ".join(sys.orig_argv[:5]))  # a flag such as -B may precede the command
sys.addaudithook(watch)
