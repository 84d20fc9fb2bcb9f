"""The `bench` command, on the CPU reference."""

import json
from xml.etree import ElementTree

import pytest

from keel_attention import cli
from keel_attention.bench import chart, inputs, sparse


@pytest.mark.windows
def test_it_writes_json_and_a_chart(tmp_path, capsys):
    assert cli.main(["bench", "--device", "cpu", "--json", "--output", str(tmp_path / "new")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result == json.loads((tmp_path / "new/keel-bench.json").read_text())
    speed = {row["backend"]: row for row in result["speed"]}
    assert 0.01 < speed["keel portable"]["error"] < 0.019
    assert speed["pytorch"]["ms"] > 0
    assert {row["family"] for row in result["accuracy"]} == set(inputs.FAMILIES)
    labels = {text.text for text in ElementTree.parse(tmp_path / "new/keel-bench.svg").iterfind(".//{*}text")}
    assert {"small", "keel portable", *inputs.FAMILIES} <= labels


def test_it_draws_sparse_attentions_time_against_its_error(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sparse, "TOLERANCES", (0.05, 0.4))
    assert cli.main(["bench", "--device", "cpu", "--sparse", "--json", "--output", str(tmp_path)]) == 0
    dense, *rows = json.loads(capsys.readouterr().out)["sparse"]
    assert dense["density"] == 1 > rows[0]["density"] > rows[-1]["density"]
    assert dense["error"] < rows[0]["error"] < 1.15 * 0.05
    labels = {text.text for text in ElementTree.parse(tmp_path / "keel-sparse.svg").iterfind(".//{*}text")}
    assert {"keel portable", "dense", "0.05", "5%"} <= labels


def test_a_cards_name_stays_text_in_the_chart():
    assert ElementTree.fromstring(chart.draw("<script>&", [], [])).find("{*}text").text == "<script>&"


def test_an_unknown_gpu_is_named(capsys):
    assert cli.main(["bench", "--device", "9"]) == 2
    assert "no GPU 9" in capsys.readouterr().err
