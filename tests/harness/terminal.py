"""A command in a real pseudo-terminal, and the screen that a user would see."""

import contextlib
import fcntl
import importlib
import os
import re
import select
import signal
import subprocess
import sys
import termios
from typing import Any

from .node import Env, Node, Word
from .process import wait_until
from .support import need

# Gives the command a session of its own, with the terminal as its controlling one.
IN_SESSION = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"


def extra_module(extra: str, name: str) -> Any:
    """Imports a module from a `pip` entry of extras.toml."""
    if (folder := str(need(extra))) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


class Terminal(contextlib.AbstractContextManager["Terminal"]):
    def __init__(
        self, node: Node, *command: Word, columns: int = 100, rows: int = 40, env: Env | None = None
    ) -> None:
        pyte = extra_module("pyte", "pyte")
        self.screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)
        self.output = b""
        self._master, self._slave = os.openpty()
        termios.tcsetwinsize(self._master, (rows, columns))
        fcntl.fcntl(self._master, fcntl.F_SETFL, os.O_NONBLOCK)
        self.modes_at_start = self.modes()
        self.popen = subprocess.Popen(
            [sys.executable, "-Sc", IN_SESSION, *map(str, command)], stdin=self._slave,
            env=node.env({"TERM": "xterm-256color", **(env or {})}, record=False), cwd=node.dir,
        )  # fmt: skip

    def modes(self) -> list[Any]:
        return termios.tcgetattr(self._master)

    def text(self) -> str:
        while select.select([self._master], [], [], 0)[0]:
            data = os.read(self._master, 65536)
            self.output += data
            self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def wait_for(self, *texts: str | re.Pattern[str]) -> str:
        """Waits until all of these are on the screen at once, and returns the screen.

        That can be half drawn, so whatever must be on it is waited for here.
        """
        patterns = [re.escape(each) if isinstance(each, str) else each for each in texts]

        def shown() -> str | None:
            ended, text = self.popen.poll() is not None, self.text()
            found = all(re.search(pattern, text) for pattern in patterns)
            assert found or not ended, f"ended without showing {texts}:\n{text}"
            return text if found else None

        try:
            return wait_until(shown)
        except AssertionError as error:
            raise AssertionError(f"{texts} did not appear:\n{self.text()}") from error

    def type(self, keys: str) -> None:
        os.write(self._master, keys.encode())

    def resize(self, columns: int, rows: int) -> None:
        self.text()
        self.screen.resize(rows, columns)
        termios.tcsetwinsize(self._master, (rows, columns))

    def hang_up(self) -> None:
        """Closes the terminal, as a lost connection does. Nothing more can be read from it."""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self._master, inheritable=False)

    def wait(self) -> int:
        """Waits for the end, and returns the exit status or the negated signal."""

        def ended() -> bool:
            over = self.popen.poll() is not None
            self.text()
            return over

        wait_until(ended, "the command's end")
        return self.popen.wait()

    def __exit__(self, *_: object) -> None:
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()
        os.close(self._master)
        os.close(self._slave)
