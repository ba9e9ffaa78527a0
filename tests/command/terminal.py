"""terminal.py ONCEVM: types into `oncevm shell` on a real terminal, and prints its exit code."""

import os
import pty
import select
import sys
import termios

pid, terminal = pty.fork()
if not pid:
    termios.tcsetwinsize(0, (31, 101))
    os.execv(sys.argv[1], [sys.argv[1], "shell", "bash"])


def expect(text):
    heard = b""
    while text not in heard:
        assert select.select([terminal], [], [], 600)[0], heard
        heard += os.read(terminal, 4096)


expect(b"$ ")
os.write(terminal, b"stty size\r")
expect(b"31 101")
# The program that answers is the one that waits: dash loses a Ctrl-C while it starts the next.
os.write(terminal, b"echo $((6 * 7)) > /tmp/answer; cat /tmp/answer -\r")
expect(b"42")
os.write(terminal, b"\x03")
expect(b"$ ")
termios.tcsetwinsize(terminal, (20, 90))
os.write(terminal, b"until [ \"$(stty size)\" = '20 90' ]; do sleep 0.1; done; exit 7\r")
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
assert termios.tcgetattr(terminal)[3] & termios.ECHO
