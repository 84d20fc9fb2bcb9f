"""A machine with fake NVIDIA cards, for processes that a test starts. The libraries come from -DKEEL_TESTS=ON."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = Path(os.environ.get("KEEL_FAKE_GPU_LIBRARIES") or ROOT / "build/fake_gpu")

PRELUDE = f"""
import json, os, pathlib, sys, time
sys.path.insert(0, {str(ROOT)!a})
from keel_attention import errors, safety
from keel_attention.diagnostics import history, report
from keel_attention.safety import gate, monitor, self_tests

# A busy test machine can hold up the monitor process for seconds. Only a test of a hang needs the usual limits.
USUAL_LIMITS = {{name: getattr(monitor, name) for name in ("START_SECONDS", "PROBE_SECONDS", "SAMPLE_SECONDS")}}
vars(monitor).update(dict.fromkeys(USUAL_LIMITS, 60))

def make(condition, device=0, on=True):
    path = pathlib.Path(os.environ["KEEL_FAKE_GPU"], f"{{condition}}-{{device}}")
    path.touch() if on else path.unlink()

def stand_still(seconds):
    '''Lets no other thread run, as Python does while it loads a library.'''
    usual, end = sys.getswitchinterval(), time.monotonic() + seconds
    sys.setswitchinterval(2 * seconds)
    while time.monotonic() < end:
        pass
    sys.setswitchinterval(usual)

def attend(device=0):
    '''One small call through the real dispatcher, as if its tensors were on the card. Returns the backend.'''
    import torch
    from keel_attention import api
    from keel_attention.call import layouts, route
    layouts.gpu_index = lambda tensor: device
    route.forget_routes()
    q = torch.ones(1, 2, 16, 64)
    api.attend(q, q, q, backend="int8")
    return list(route.known.values())[-1].backend

def launch(device=0):
    '''Announces another library's INT8 kernel, which spares a test the seconds that importing torch takes.'''
    safety.note_foreign_int8(device, "comfy kitchen", (1, 56, 56, 29970, 29970, 128))

def guarded(device=0):
    '''Whether safe mode keeps another library's INT8 kernel off the card.'''
    return safety.safe_mode_reason(device) is not None

def await_incident():
    while not (incident := report.build().data["last_incident"]):
        time.sleep(0.1)
    return incident

def await_samples(more):
    wanted = len(history.flight()["samples"]) + more
    while len(history.flight()["samples"]) < wanted:
        time.sleep(0.1)

def say(value):
    print(json.dumps(value), flush=True)
"""


def card(name="NVIDIA GeForce RTX 5060 Ti", capability=120, faults=None):
    """`faults` maps a kernel's name, or "*", to wrong, nan, overrun, crash, hang, missing, 700 or lose.

    Also to idle (it does nothing), large (1,024 threads are too many), reversed (for rank) or optimistic (for cut).
    """
    return {"name": name, "capability": capability, "faults": faults or {}}


class FakeGpu:
    def __init__(self, folder):
        if not LIBRARIES.is_dir():
            pytest.skip("the fake driver is not built: configure with -DKEEL_TESTS=ON")
        self.folder = folder
        self.home = folder / "état de Keel 状态"
        search = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
        path = os.pathsep.join(filter(None, [str(LIBRARIES), os.environ.get(search)]))
        self.env = os.environ | {"KEEL_FAKE_GPU": str(folder), "KEEL_HOME": str(self.home), search: path}
        self.env["PYTHONIOENCODING"] = "utf-8"
        self.fit(card())

    def fit(self, *cards, driver="610.88", cuda=13030, init_error=0):
        machine = {"cards": cards, "driver": driver, "cuda": cuda, "init_error": init_error}
        (self.folder / "gpu.json").write_text(json.dumps(machine), encoding="utf-8")

    def make(self, condition, device=0, on=True):
        """To CUDA and NVML: lost. To CUDA: faulted (error 700), idle (no context), full, busy, dying (ends its user).

        An emulated card runs the kernels' own source in place of the CPU reference.

        To NVML: silent (error 999), mute (reports nothing), hanging, crashing, laptop, old-nvml.
        """
        path = self.folder / f"{condition}-{device}"
        path.touch() if on else path.unlink(missing_ok=True)

    def reboot(self, at_once=True):
        """Ends the monitor processes. Unless `at_once`, they have had the time to see their processes end."""
        with (self.folder / "boots").open("a") as boots:
            boots.write("+")
        self.make("lost", on=False)
        for path in self.home.glob("markers/*.outlived") if at_once else ():
            path.unlink()
        for path in [*self.home.glob("markers/*.json"), *self.home.glob("records/*")]:
            path.write_bytes(re.sub(rb'"boot": ?"[^"]*"', b'"boot":"the boot before"', path.read_bytes()))

    def launches(self):
        """The kernels that any process launched since this was last asked."""
        log = self.folder / "launches.txt"
        names = set(log.read_text(encoding="utf-8").split()) if log.exists() else set()
        log.unlink(missing_ok=True)
        return names

    def start(self, script):
        """Runs `script` after PRELUDE. It can `say` values, and wait for the test with `input()`."""
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
        return subprocess.Popen(command, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")

    def run(self, script):
        """The values that `script` says."""
        process = self.start(script)
        output, _ = process.communicate(timeout=300)
        assert process.returncode == 0
        return [json.loads(line) for line in output.splitlines()]

    def cli(self, *arguments):
        command = [sys.executable, str(ROOT / "keel.py"), *map(str, arguments)]
        return subprocess.run(
            command, env=self.env, input="", capture_output=True, encoding="utf-8", errors="replace", timeout=300
        )

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)

    def device(self, index=0):
        return self.json("report")["devices"][index]
