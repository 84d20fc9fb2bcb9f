"""A Python child process with the native module, for work that may hang or crash."""

import contextlib
import queue
import subprocess
import sys
import threading
from pathlib import Path

TAG = "keel-report "  # Python's start-up hooks and the driver may print too.
_STEP_SECONDS = 0.1
_ROOT = Path(__file__).resolve().parents[2]
# A portable Python ignores PYTHONPATH and the working directory, so the child is told where the package is.
# It is told the tag as well, since a traceback may quote this source.
_PRELUDE = """
import sys
for stream in (sys.stdin, sys.stdout, sys.stderr):
    stream.reconfigure(encoding="utf-8", errors="replace")
sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]
from keel_attention import native
safety = native.load().safety
def report(line, tag=sys.argv.pop(1)):
    print(tag + line, flush=True)
"""


def steps(seconds: float) -> list[float]:
    """A time limit, as short waits.

    This process can stand still for long: a library loads with the GIL held, or the machine sleeps. No report is read
    meanwhile, so by the clock the child would seem to hang. In steps, that costs it only one of them.
    """
    return [_STEP_SECONDS] * round(seconds / _STEP_SECONDS) or [seconds]


class Child:
    """Runs `script`, which has `safety` and `report(line)`. Raises OSError.

    A child that is stuck in the driver may outlive its killing, so nothing here blocks on it.
    """

    def __init__(self, script: str, *arguments: str) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PRELUDE + script, str(_ROOT), TAG, *arguments],
            # Not Keel's folder: the Manager's Disable renames that, which Windows refuses for a working directory.
            cwd=Path(sys.executable).parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C and the closing of the console must not reach it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._reports: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._remark = ""
        threading.Thread(target=self._listen, name="keel-child", daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError), self.process:
            for line in self.process.stdout or ():
                remark, tag, report = line.decode(errors="replace").partition(TAG)
                if tag:
                    self._reports.put(report)
                else:
                    self._remark = f", {remark.strip()[:200]}"
        self._reports.put("")

    def receive(self, seconds: float) -> str | None:
        """The next report: empty once the child has ended, and None if none came in time."""
        for step in steps(seconds):
            with contextlib.suppress(queue.Empty):
                return self._reports.get(timeout=step)
        return None

    def send(self, line: str | None) -> None:
        """None ends the child's input. If the child has gone, `receive` says so."""
        with contextlib.suppress(OSError, ValueError):
            if (pipe := self.process.stdin) and line is None:
                pipe.close()
            elif pipe:
                pipe.write(f"{line}\n".encode())
                pipe.flush()

    def ending(self) -> str:
        """How it ended, unless that was normally."""
        return f"crashed (exit code {self.process.returncode}{self._remark})" if self.process.returncode else ""
