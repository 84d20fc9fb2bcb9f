"""How `auto` chooses between INT8 and PyTorch."""

import itertools
import json
import logging
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from judge import noise

from keel_attention import attention, bench, native
from keel_attention.call import size_rule

H100, RTX_5060_TI = (90, 132, 1_980_000, 232_448), (120, 36, 2_572_000, 101_376)


def uses_int8(model, heads, queries, keys, dim=128, **options):
    return not model.objection((1, heads, heads, queries, keys, dim), **options)


def built_in(card):
    return native.load().SpeedModel(native.load().Card(*card), "", [])


@pytest.mark.parametrize("card", [H100, RTX_5060_TI])
def test_long_calls_are_int8_and_short_key_lists_never(card):
    model = built_in(card)
    assert uses_int8(model, 56, 30_000, 30_000)
    assert uses_int8(model, 32, 16_384, 16_384, 64)
    assert not uses_int8(model, 1, 16, 1024)
    assert "accurate" in model.objection((1, 40, 40, 32_760, 512, 128), slow_in_pytorch=True)


def test_the_rule_differs_between_cards():
    assert not uses_int8(built_in(H100), 56, 512, 299_520)
    assert uses_int8(built_in(RTX_5060_TI), 56, 2_048, 2_048)
    assert not uses_int8(built_in(H100), 56, 2_048, 2_048)
    assert uses_int8(built_in(H100), 56, 2_048, 2_048, slow_in_pytorch=True)


def test_keys_that_fill_no_whole_tile_count_against_cudnn():
    assert not uses_int8(built_in(H100), 24, 8_192, 1_152, dim=64)
    assert uses_int8(built_in(H100), 24, 8_192, 1_151, dim=64)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Device 0 is an RTX 5060 Ti with no stored timings."""
    monkeypatch.setenv("KEEL_HOME", str(tmp_path))
    monkeypatch.setattr(native, "card", lambda device: native.load().Card(*RTX_5060_TI))
    size_rule.rule.cache_clear()
    yield
    size_rule.rule.cache_clear()


def timings(int8_fixed_ms):
    """A card on which INT8 has twice PyTorch's rate, after a fixed cost."""
    for heads, queries, keys in itertools.product((8, 32), (1024, 4096, 16_384), (1024, 4096, 16_384)):
        pytorch_ms = heads * queries * keys * 1e-8
        yield heads, 128, queries, keys, int8_fixed_ms + pytorch_ms / 2, pytorch_ms


@pytest.mark.windows
def test_stored_timings_replace_the_built_in_rule(card):
    before = size_rule.table(0)
    assert before["source"] == "reasoned, not measured"
    size_rule.store(0, "portable_128", list(timings(int8_fixed_ms=10)))
    after = size_rule.table(0)
    assert 8_192 <= after["int8_from_rows"]["128"] <= 10_240  # 24 * rows^2 * 1e-8 / 2 is 10 ms at 9,129 rows.
    assert after["int8_from_rows"]["64"] == before["int8_from_rows"]["64"]
    assert "portable_128" in after["summary"]


@pytest.mark.windows
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_timings_saved_again_by_an_editor_read_the_same(card, encoding):
    size_rule.store(0, "portable_128", list(timings(10)))
    expected, path = size_rule.table(0), size_rule.path(0)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding, newline="\r\n")
    size_rule.rule.cache_clear()
    assert size_rule.table(0) == expected


@pytest.mark.windows
@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:50],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"heads": 8', '"heads": 0'),
    ],
    ids=["truncated", "wrong shape", "newer", "bad number"],
)
def test_unreadable_timings_are_left_alone_and_named_in_the_log(card, spoil, caplog):
    size_rule.store(0, "portable_128", list(timings(10)))
    path = size_rule.path(0)
    path.write_text(text := spoil(path.read_text()))
    with caplog.at_level(logging.WARNING, "keel"):
        assert size_rule.table(0)["source"] == "reasoned, not measured"
    assert str(path) in caplog.text
    assert path.read_text() == text


@pytest.fixture
def refit(monkeypatch, capsys):
    def run(*file):
        script, status = str(Path(__file__).parents[2] / "benchmarks/refit.py"), 0
        monkeypatch.setattr(sys, "argv", [script, *map(str, file)])
        monkeypatch.setattr(sys, "path", [str(Path(script).parent), *sys.path])
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as ending:
            status = ending.code
        return subprocess.CompletedProcess(script, status, *capsys.readouterr())

    return run


def numbers(row):
    return [float(number) for number in re.findall(r"[\d.e+-]+", row.partition("//")[0])]


def test_the_built_in_rule_is_the_fit_of_the_timings_in_the_repository(refit):
    done = refit()
    assert done.returncode == 0, done.stderr
    *rows, _ragged, verdict, _refitted = done.stdout.splitlines()
    for row, weights in zip(rows, built_in(H100).weights, strict=True):
        assert "not timed" not in row
        assert numbers(row) == pytest.approx([*weights.int8, *weights.pytorch], rel=0.01)
    assert verdict.startswith("The built-in rule picks the slower path on 0 of")


def test_refitting_recovers_the_rate_behind_the_timings(card, refit):
    size_rule.store(0, "hopper_128", list(timings(int8_fixed_ms=3)))
    done = refit(size_rule.path(0))
    assert done.returncode == 0, done.stderr
    (row,) = [line for line in done.stdout.splitlines() if line.endswith("// 128")]
    assert numbers(row)[9] == pytest.approx(128 * 132 * 1e-5, rel=0.05)  # A key, for 128 rows on each multiprocessor.
    assert "// 64: not timed" in done.stdout
    misses = dict(re.findall(r"The (\S+) rule picks the slower path on (\d+) of 18", done.stdout))
    assert int(misses["built-in"]) > 0 and misses["refitted"] == "0"


def test_refitting_names_a_file_that_it_cannot_read(tmp_path, refit):
    (file := tmp_path / "timings.json").write_text("[]")
    done = refit(file)
    assert done.returncode == 2 and f"{file} is not" in done.stderr
    file.unlink()
    done = refit(file)
    assert done.returncode == 2 and f"there is no {file}: make it with --time" in done.stderr


@pytest.mark.gpu
def test_auto_follows_the_rule():
    for keys, backend in ((512, "pytorch"), (16_384, "int8")):
        qkv = noise(heads=24, queries=16_384, keys=keys, device="cuda")
        assert torch.equal(attention(*qkv), attention(*qkv, backend=backend))


@pytest.mark.gpu
def test_auto_leaves_a_dense_additive_mask_to_pytorch():
    qkv = noise(heads=24, queries=8192, keys=8192, device="cuda")
    keep = torch.rand(8192, 8192, device="cuda") < 0.5
    for mask, backend in ((keep, "int8"), (keep.bfloat16(), "pytorch")):
        assert torch.equal(attention(*qkv, attn_mask=mask), attention(*qkv, attn_mask=mask, backend=backend))


def test_tuning_needs_a_gpu():
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        bench.tune(torch.device("cpu"), print)
