"""The command line. The exit status is 0 for a good result, 1 for a bad one and 2 for a command that could not run."""

import argparse
import io
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import command_line, native, safety
from .diagnostics import analysis, history, privacy, report
from .errors import DeviceFault, Unsupported
from .safety import state

SOAK_WARNING = (
    "A soak holds the GPU under the load that has made some cards vanish until the next reboot. "
    "It may force a reboot: save your work first."
)


def _show(args: argparse.Namespace, data: dict[str, Any], text: str) -> None:
    print(json.dumps({"version": 1} | data, indent=2) if args.json else text)


def _progress(text: str) -> None:
    """One line that is rewritten on a terminal."""
    print(text, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


def _gpus(chosen: int | str | None) -> list[int]:
    """The chosen GPU's index, or all of them."""
    count = len(state.device_uuids())
    found = [index for index in range(count) if chosen in (None, index, str(index))]
    if chosen is not None and not found:
        raise ValueError(f"there is no GPU {chosen}: the driver lists {count}")
    return found


def _selftest(args: argparse.Namespace) -> int:
    devices = _gpus(args.device)
    for device in devices:
        _progress(f"Testing GPU {device}...")
        state.refreshed_supervisor().forget_verdicts(device)
        safety.wait_for_self_tests(device, even_in_safe_mode=True)
    built = report.build()
    _show(args, built.data, built.text.partition("\n\nVersions")[0])
    states = {result["state"] for device in devices for result in built.data["devices"][device]["kernels"].values()}
    return 0 if states == {"passed"} else 1


def _report(args: argparse.Namespace) -> int:
    built = report.build()
    _show(args, built.data, built.text)
    return 0


def _analyze(args: argparse.Namespace) -> int:
    result = analysis.analyze(args.files, args.record)
    _show(args, result, analysis.text(result))
    return 0


def _reset(args: argparse.Namespace) -> int:
    native.load()
    done, message = safety.reset()
    _show(args, {"done": done, "message": message}, message)
    return 0 if done else 1


def _confirm_soak(args: argparse.Namespace) -> None:
    print(SOAK_WARNING, file=sys.stderr)
    if not args.yes:
        print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if not sys.stdin.isatty() or sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise ValueError("the soak was not confirmed; answer y, or add --yes")


def _soak(args: argparse.Namespace) -> int:
    native.load()
    device = "cpu" if args.device == "cpu" else f"cuda:{_gpus(args.device)[0]}"
    _confirm_soak(args)
    from .diagnostics import soak

    shown = -1

    def progress(elapsed: float, seconds: float) -> None:
        nonlocal shown
        if int(elapsed) > shown:
            shown = int(elapsed)
            _progress(f"{shown} of {seconds:g} s")

    safety.begin_prompt("soak")
    try:
        # A card in safe mode may be soaked, since that is how a remedy is tried. A refused kernel may not.
        with safety.unguarded(keep_self_test=True):
            size = args.heads, args.rows, args.rows
            result = soak.run(soak.backend(args.backend), size, device, args.seconds, progress)._asdict()
    except Unsupported:
        raise
    except (RuntimeError, OverflowError) as error:
        result = {"failure": str(error).partition("\n")[0]}
    safety.end_prompt(result["failure"])
    samples = history.flight()["samples"]
    for key in ("power_w", "temperature_c"):
        values = [sample[key] for sample in samples if str(sample["device"]) == args.device and sample[key] is not None]
        result[f"peak_{key}"] = max(values, default=None)
    if result["failure"]:
        text = f"Failed: {result['failure']}\nSee the order of events: {command_line('analyze')}"
    else:
        text = (
            f"Passed: {result['calls']} calls on {args.backend} in {result['seconds']:.0f} s, all alike, "
            f"worst checked row off by {result['error']:.1%}. Peak power {result['peak_power_w'] or 'unknown'} W, "
            f"peak temperature {result['peak_temperature_c'] or 'unknown'} C. One pass does not prove the card stable."
        )
    _show(args, {"backend": args.backend} | result, text)
    return 1 if result["failure"] else 0


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


def _parser(with_bench: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="keel", description="Test, measure and diagnose Keel's INT8 attention.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, run: Callable[[argparse.Namespace], int] | None, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(run=run)
        return command

    selftest = add("selftest", _selftest, "test the kernels afresh against a float64 reference")
    selftest.add_argument("--device", type=int, help="a GPU's index (default: all)")
    add("report", _report, "print the diagnostics report, ready for a bug report")
    bench = add("bench", None, "compare the backends' speed and error")
    if with_bench:  # It imports torch, which the other commands are spared.
        from . import bench as benchmark

        benchmark.add_arguments(bench)
        bench.set_defaults(run=benchmark.run)
    soak = add("soak", _soak, "hold a backend under sustained load; may force a reboot")
    soak.add_argument("--backend", choices=["int8", "precise", "pytorch", "kitchen"], default="int8")
    soak.add_argument("--seconds", type=_positive(float), default=120, help="default: 120")
    soak.add_argument("--rows", type=_positive(int), default=30_000, help="default: 30000")
    soak.add_argument("--heads", type=_positive(int), default=56, help="default: 56")
    soak.add_argument("--device", default="0", help="a GPU's index, or cpu (default: 0)")
    soak.add_argument("--yes", action="store_true", help="do not ask first")
    analyze = add("analyze", _analyze, "put the events round a lost GPU in order")
    analyze.add_argument("files", nargs="*", type=Path, help="Keel records, and logs of ComfyUI, the system or a card")
    analyze.add_argument("--record", action="store_true", help="add the last incident's record (default with no files)")
    add("reset", _reset, "lift safe mode and forget the self-test verdicts")
    return parser


def _run(argv: Sequence[str]) -> int:
    args = _parser(with_bench="bench" in argv[:1]).parse_args(argv)
    try:
        return int(args.run(args))
    except BrokenPipeError:
        raise
    except (Unsupported, DeviceFault, ImportError, OSError, ValueError) as error:
        message = privacy.redact(str(error)) if args.command in ("analyze", "report") else str(error)
        print(f"keel {args.command}: {message}", file=sys.stderr)
        if args.json:
            _show(args, {"error": message}, "")
        return 2


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows pipe takes only its code page.
    try:
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough, as `head` does. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
