import json

import pytest
from fake_gpu import ROOT

SMALL = ("--device", "cpu", "--rows", 200, "--heads", 2, "--seconds", 0.2)


def test_a_soak_warns_and_runs_only_when_asked(gpu):
    result = gpu.cli("soak")
    assert result.returncode == 2 and "reboot" in result.stderr and "--yes" in result.stderr
    assert not (gpu.home / "records").exists()


@pytest.mark.parametrize("arguments", [("--seconds", "nan"), ("--rows", "0"), ("--device", "7")])
def test_bad_arguments_are_refused(gpu, arguments):
    result = gpu.cli("soak", "--yes", *arguments)
    assert result.returncode == 2 and arguments[1] in result.stderr


def test_a_soak_checks_records_and_shows_progress(gpu):
    pytest.importorskip("torch")
    result = gpu.cli("soak", "--yes", "--json", *SMALL)
    soaked = json.loads(result.stdout)
    assert result.returncode == 0 and "calls" in result.stderr
    assert soaked["failure"] is None and 0.005 < soaked["error"] < 0.03
    assert gpu.json("report")["last_render"]["calls"] == {"int8": soaked["calls"]}


@pytest.mark.parametrize(
    ("bad_call", "value", "failure"),
    [(1, 0, "off by"), (1, float("nan"), "not finite"), (3, 0, "call 3 gave another result")],
)
def test_a_soak_notices_a_wrong_result(bad_call, value, failure, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT)
    from keel_attention.safety import soak

    calls = []

    def attention(q, k, v, backend):
        calls.append(torch.nn.functional.scaled_dot_product_attention(q, k, v))
        if len(calls) == bad_call:
            calls[-1][0, -1, -1] = value
        return calls[-1]

    monkeypatch.setattr(soak, "attention", attention)
    result = soak.soak("int8", 600, 200, 2, "cpu", lambda *_: None)
    assert failure in result["failure"] and "NaN" not in json.dumps(result)
