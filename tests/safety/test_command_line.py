import os
import subprocess
import sys

import pytest
from fake_gpu import ROOT

pytestmark = pytest.mark.windows


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe is an invalid argument there")
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["report"], ["report", "--json"], ["--help"]])
def test_a_reader_that_has_left_causes_no_complaint(gpu, arguments, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, ROOT / "keel.py", *arguments]
        env = gpu.env | {"PYTHONUNBUFFERED": unbuffered}
        result = subprocess.run(command, env=env, stdout=pipe, stderr=subprocess.PIPE, timeout=300)
    assert result.stderr == b"" and result.returncode in (0, 141)


def test_a_fault_during_a_benchmark_is_a_message(gpu):
    pytest.importorskip("torch")
    script = """
        import io
        from keel_attention import bench, cli
        def fault(args):
            raise errors.DeviceFault("Restart.")
        bench.run = fault
        sys.stderr = io.StringIO()
        say([cli.main(["bench"]), sys.stderr.getvalue()])
    """
    assert gpu.run(script) == [[2, "keel bench: Restart.\n"]]


def test_the_commands_that_need_no_torch_do_not_import_it(gpu):
    script = """
        from keel_attention import cli
        sys.stdout = sys.stderr
        cli.main(["report"]); cli.main(["reset"])
        sys.stdout = sys.__stdout__
        say("torch" in sys.modules)
    """
    assert gpu.run(script) == [False]


def test_an_attention_call_imports_no_diagnostics(gpu):
    pytest.importorskip("torch")
    script = """
import os, sys, torch
sys.path.insert(0, os.getcwd())  # A portable Python leaves it out.
import keel_attention
from keel_attention.call import layouts
layouts.gpu_index = lambda tensor: 0
keel_attention.attention(*torch.ones(3, 1, 2, 16, 64), backend="int8")
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=gpu.env, text=True).split()
    assert "keel_attention.safety.gate" in modules and "keel_attention.diagnostics" not in modules
