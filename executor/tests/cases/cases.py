"""Ordinary code that has broken other sandboxes. The first argument chooses the case."""

import os
import sys
import time

case = sys.argv[1]
if case == "alternate":
    for _ in range(20):
        sys.stdout.write("o" * 50_000)
        sys.stderr.write("e" * 50_000)
elif case == "write":
    print(end="x" * int(sys.argv[2]))
elif case == "sleep":
    print("early")
    time.sleep(1000)
elif case == "coffee":
    print(end="☕" * 100_000)
elif case == "bytes":
    sys.stdout.buffer.write(b"a\xff\0b")
elif case == "complain":
    print("warning", file=sys.stderr)
elif case == "count":
    print(len(sys.stdin.read()))
elif case == "background":
    os.posix_spawn("/usr/bin/sleep", ["sleep", "1000"], {})
    print("hi")
elif case == "kill":
    os.kill(os.getpid(), 15)
elif case == "exit":
    sys.exit(143)
elif case == "hog":
    print("early")
    held = []
    while True:
        held.append(b"x" * 10_000_000)
elif case == "random":
    import random

    print(random.random())
elif case == "date":
    print(int(time.time()))
elif case == "system":
    import datetime
    import socket
    import zoneinfo

    with socket.create_server(("localhost", 8000)), socket.create_connection(("localhost", 8000)):
        open(os.path.expanduser("~/x"), "w").close()
    with open("/dev/stdin") as source, open("/dev/stderr", "w") as sink:
        sink.write(source.read())
    print(datetime.datetime.fromtimestamp(0, zoneinfo.ZoneInfo("Asia/Tokyo")).hour)
