"""The machine code in the built module, for every card, read with no GPU."""

import os
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import sass

from keel_attention import native
from keel_attention.freshness import MODULE

BINARY = Path(os.environ.get("KEEL_TEST_BINARY") or MODULE)  # Another build of these sources, for any platform.
PORTABLE = {"sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120"}
WITH_TMA = {"sm_90", "sm_120"}
GEFORCE_SHARED_BYTES = 99 * 1024
ATTENTION = {f"keel_{kernel['name']}": kernel for kernel in native.load().kernels()}
ROUTING = [f"keel_{stage}_{dim}" for stage in ("rank", "pilot") for dim in (64, 128)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Listings and resource use by kernel and architecture, and the kernels that also come as PTX."""
    found = SimpleNamespace(listings=defaultdict(dict), resources=defaultdict(dict), ptx=set())
    image = tmp_path_factory.mktemp("images") / "image.fatbin"
    for data in sass.fat_binaries(BINARY.read_bytes()):
        image.write_bytes(data)
        for option, table in (("-sass", found.listings), ("-res-usage", found.resources)):
            for (name, architecture), text in sass.by_function(sass.cuobjdump(option, image)).items():
                table[name][architecture] = text
        found.ptx.update(re.findall(r"\.entry (\w+)", sass.cuobjdump("-ptx", image)))
    return found


def test_every_kernel_is_built_for_its_cards(built):
    assert set(built.listings) > set(ATTENTION)
    for name, listings in built.listings.items():
        if "hopper" in name:
            assert set(listings) == {"sm_90a"}, name
        elif ATTENTION.get(name, {}).get("bulk"):
            assert set(listings) == WITH_TMA, name
        else:
            expected = PORTABLE - {"sm_75"} if name == "keel_portable_64" else PORTABLE
            assert set(listings) == expected and name in built.ptx, name


@pytest.mark.parametrize("name", [*ATTENTION, *ROUTING])
def test_no_main_loop_spills(built, name):
    assert built.listings[name]
    spills = {}
    for architecture, listing in built.listings[name].items():
        loops = sass.main_loops(sass.parse(listing))
        assert loops, f"no loop on the tensor cores in {architecture}"
        if count := sum(len(sass.spills(loop)) for loop in loops):
            spills[architecture] = count
    assert spills == {}


@pytest.mark.parametrize("name", [*ATTENTION, "keel_pilot_64", "keel_pilot_128"])
def test_no_main_loop_flushes_to_zero(built, name):
    """Products with V are read as subnormal floats, so -ftz=true or --use_fast_math would make every output wrong."""
    for architecture, listing in built.listings[name].items():
        loops = sass.main_loops(sass.parse(listing))
        assert any(instruction.opcode == "FFMA" for loop in loops for instruction in loop), architecture
        assert not any(map(sass.flushing_multiply_adds, loops)), architecture


def test_portable_kernels_fit_a_geforce_card(built):
    sizes = {
        (name, architecture): sass.static_shared_bytes(usage, architecture)
        + ATTENTION.get(name, {}).get("shared_bytes", 0)
        for name, usages in built.resources.items()
        for architecture, usage in usages.items()
        if "hopper" not in name and architecture != "sm_75"
    }
    assert sizes
    assert {kernel: size for kernel, size in sizes.items() if size > GEFORCE_SHARED_BYTES} == {}


def test_kernels_fit_turing(built):
    """There a launch gets at most 56 KB of dynamic shared memory, out of 64."""
    dynamic = [name for name in built.resources if name in (*ATTENTION, *ROUTING, "keel_halve", "keel_subtree")]
    sizes = {
        name: sass.static_shared_bytes(usages["sm_75"], "sm_75") + (56 * 1024 if name in dynamic else 0)
        for name, usages in built.resources.items()
        if "sm_75" in usages
    }
    assert sizes
    assert {name: size for name, size in sizes.items() if size > 64 * 1024} == {}


def compiled_loops(folder, flag):
    source, image = Path(__file__).with_name("many_sums.cu"), folder / "image.fatbin"
    nvcc = shutil.which("nvcc") or pytest.skip("needs nvcc on PATH")
    subprocess.run([nvcc, "--fatbin", "-arch=sm_80", flag, source, "-o", image], check=True)
    (listing,) = sass.by_function(sass.cuobjdump("-sass", image)).values()
    return sass.main_loops(sass.parse(listing))


@pytest.mark.parametrize(("registers", "spilt"), [(255, False), (64, True)])
def test_the_reader_tells_a_loop_that_spills(tmp_path, registers, spilt):
    assert {bool(sass.spills(loop)) for loop in compiled_loops(tmp_path, f"-maxrregcount={registers}")} == {spilt}


@pytest.mark.parametrize(("flag", "flushed"), [("-ftz=false", False), ("-ftz=true", True), ("--use_fast_math", True)])
def test_the_reader_tells_a_loop_that_flushes(tmp_path, flag, flushed):
    assert {bool(sass.flushing_multiply_adds(loop)) for loop in compiled_loops(tmp_path, flag)} == {flushed}
