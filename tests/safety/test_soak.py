import json

import pytest

SMALL = ("--device", "cpu", "--rows", 200, "--heads", 2, "--seconds", 0.2)


def test_a_soak_warns_and_runs_only_when_asked(gpu):
    result = gpu.cli("soak")
    assert result.returncode == 2 and "reboot" in result.stderr and "--yes" in result.stderr
    assert not (gpu.home / "records").exists()


@pytest.mark.parametrize("arguments", [("--seconds", "nan"), ("--rows", "0"), ("--device", "7")])
def test_bad_arguments_are_refused(gpu, arguments):
    result = gpu.cli("soak", "--yes", *arguments)
    assert result.returncode == 2 and arguments[1] in result.stderr


@pytest.mark.oldest_torch
def test_a_soak_checks_records_and_shows_progress(gpu):
    pytest.importorskip("torch")
    result = gpu.cli("soak", "--yes", "--json", *SMALL)
    soaked = json.loads(result.stdout)
    assert result.returncode == 0 and ("of 0.2 s" in result.stderr) == (soaked["calls"] > 1)
    assert soaked["failure"] is None and 0.005 < soaked["error"] < 0.04
    assert gpu.json("report")["last_render"]["calls"] == {"int8": soaked["calls"]}


@pytest.mark.parametrize(
    ("bad_call", "value", "failure"),
    [(1, 0, "off by"), (1, float("nan"), "not finite"), (3, 0, "call 3 gave another result")],
)
def test_a_soak_notices_a_wrong_result(bad_call, value, failure):
    torch = pytest.importorskip("torch")
    from keel_attention.diagnostics import soak

    calls = []

    def attention(q, k, v):
        calls.append(torch.nn.functional.scaled_dot_product_attention(q, k, v))
        if len(calls) == bad_call:
            calls[-1][0, -1, -1] = value
        return calls[-1]

    result = soak.run(attention, (2, 200, 200), "cpu", 600, lambda *_: None)
    assert failure in result.failure and "NaN" not in json.dumps(result)
