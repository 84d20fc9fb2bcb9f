"""What benchmarks/targets.py reports, with made-up times in place of a card's."""

import argparse
import importlib.util
import math
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture
def race(monkeypatch, capsys):
    """Runs a section on contenders that take the given milliseconds. Gives the exit code and the lines."""
    monkeypatch.setattr(sys, "path", list(sys.path))  # The script puts the root first.
    spec = importlib.util.spec_from_file_location("targets", Path(__file__).parents[2] / "benchmarks/targets.py")
    spec.loader.exec_module(targets := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(targets.Case, "make", lambda *_: ())
    targets.GPU, targets.ms = "meta", lambda milliseconds, **_: milliseconds

    def run(times, section="speed"):
        targets.contenders = lambda _: times
        with pytest.raises(SystemExit) as end:
            targets.finish(argparse.ArgumentParser(), [section], targets.SECTIONS)
        return end.value.code, capsys.readouterr().out.splitlines()[1:]

    return run


@pytest.mark.parametrize(("peer", "code"), [(2, 0), (1.5, "1 missed"), (1.2, "4 missed"), (math.nan, "4 missed")])
def test_a_missed_target_fails_the_run(race, peer, code):
    assert race({"keel portable": 1, "comfy-kitchen": peer})[0] == code


def test_a_target_without_its_peer_is_listed_as_not_run(race):
    _, lines = race({"keel portable": 1})
    assert "not run h3, keel portable: it needs comfy-kitchen" in lines
    assert all(line.startswith("not run") for line in lines)


def test_hoppers_mask_targets_are_listed_as_not_run_on_another_card(race):
    code, lines = race({"keel portable": 1}, "masks")
    assert "not run masks, keel hopper: it needs keel hopper" in lines
    assert code == "1 missed" and sum("keel portable" in line for line in lines) == 4
