"""The probe and the self-test on this machine's own card."""

import ctypes
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig

import pytest
from fake_gpu import ROOT

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

# In place of the kernels for head size 64: one that computes nothing, one that writes to no memory, and one missing.
WRONG_KERNELS = b"""
.version 8.0
.target sm_80
.address_size 64
.visible .entry keel_portable_64(.param .u64 unused) { ret; }
.visible .entry keel_portable_64_masked(.param .u64 unused) {
  .reg .u64 nowhere;
  mov.u64 nowhere, 8;
  st.volatile.global.u64 [nowhere], nowhere;
  ret;
}
\0"""

USE_THEM = """
import json, sys, torch
sys.path.insert(0, sys.argv[1])
import keel_attention
from keel_attention import errors, safety
from keel_attention.diagnostics import report
q = torch.randn(1, 2, 2000, 64, device="cuda", dtype=torch.bfloat16)
try:
    keel_attention.attention(q, q, q, backend="int8", kernel="portable_64")
except errors.Unsupported as refusal:
    result = keel_attention.attend(q, q, q, backend="int8", kernel="portable_64")
    close = torch.allclose(result, torch.nn.functional.scaled_dot_product_attention(q, q, q), atol=0.05)
    print(json.dumps([str(refusal), close, report.build().data["devices"][0]["kernels"]]))
"""


def python(home, *arguments):
    env = os.environ | {"KEEL_HOME": str(home)}
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, stdout=subprocess.PIPE, timeout=600).stdout


def test_the_probe_agrees_with_torch_and_every_kernel_passes(tmp_path):
    device = json.loads(python(tmp_path, ROOT / "keel.py", "selftest", "--device", 0, "--json"))["devices"][0]
    print(python(tmp_path, ROOT / "keel.py", "report").decode())
    print(f"GPU time of the self-test: {sum(each.get('gpu_ms', 0) for each in device['kernels'].values()):.0f} ms")
    card = torch.cuda.get_device_properties(0)
    assert str(card.uuid) not in json.dumps(device)
    assert any(tmp_path.glob(f"verdicts/GPU-{card.uuid}_*.json"))
    assert (device["name"], device["capability"]) == (card.name, f"sm_{card.major}{card.minor}")
    assert device["state"] == "ok" and 0 < device["temperature_c"] < 110
    assert {each["state"] for each in device["kernels"].values()} == {"passed"}


def sabotage(module):
    """Overwrites the fat binary that holds keel_portable_64 with text, which the driver takes as PTX."""
    data = module.read_bytes()
    torch.zeros(1, device="cuda")
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    for magic in re.finditer(b"\x50\xed\x55\xba\x01\x00\x10\x00", data):
        start = magic.start()
        image = data[start : start + 16 + struct.unpack_from("<Q", data, start + 8)[0]]
        loaded, function = ctypes.c_void_p(), ctypes.c_void_p()
        if cuda.cuModuleLoadData(ctypes.byref(loaded), image) != 0:
            continue
        if cuda.cuModuleGetFunction(ctypes.byref(function), loaded, b"keel_portable_64") == 0:
            module.write_bytes(data[:start] + WRONG_KERNELS + data[start + len(WRONG_KERNELS) :])
            return
    pytest.fail("no image holds keel_portable_64")


def test_wrong_kernels_are_refused_and_the_callers_context_survives(tmp_path):
    shutil.copytree(ROOT / "keel_attention", tmp_path / "keel_attention")
    sabotage(tmp_path / "keel_attention" / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}")
    refusal, fell_back_correctly, kernels = json.loads(python(tmp_path, "-c", USE_THEM, tmp_path))
    failed = {name: each["reason"] for name, each in kernels.items() if each["state"] != "passed"}
    print(failed)
    assert "portable_64 failed its self-test" in refusal and fell_back_correctly
    assert "not finite" in failed["portable_64"]
    assert "CUDA error 700" in failed["portable_64_masked"]
    assert "CUDA error 500" in failed["portable_64_precise"]
    assert all(name.startswith("portable_64") for name in failed)


QUOTE_THEN_FAULT = """
import json, sys, torch
sys.path.insert(0, sys.argv[1])
from keel_attention import safety
from keel_attention.diagnostics import report
def verdict():
    safety.note_log("CUDA error: device-side assert triggered")
    return report.build().data["devices"][0]["verdict"]["text"]
ones = torch.ones(4, device="cuda")
safety.begin_prompt()
quoted = verdict()
try:
    ones[torch.tensor([9], device="cuda")].item()
except RuntimeError:
    print(json.dumps([quoted, verdict()]))
"""


def test_the_driver_tells_a_quoted_error_from_a_real_one(tmp_path):
    quoted, real = json.loads(python(tmp_path, "-c", QUOTE_THEN_FAULT, ROOT).splitlines()[-1])
    assert "unusable" not in quoted and "unusable after CUDA error 710" in real
