"""Writes the build's generated sources: `generate.py images.cpp IMAGE...` and `generate.py source_id.cpp`."""

import hashlib
import runpy
import struct
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def images_source(images: list[Path]) -> str:
    """Defines runtime/cuda/images.h. Whole words compile fast, and align an image as the driver needs."""
    digest = hashlib.sha256()
    cases = []
    for image in sorted(images):
        data = image.read_bytes()
        digest.update(data)
        words = ",\n".join(hex(word) for (word,) in struct.iter_unpack("<Q", data + bytes(-len(data) % 8)))
        cases.append(f'if (stem == "{image.stem}") {{ static const std::uint64_t data[] = {{{words}}}; return data; }}')
    return "\n".join(
        [
            '#include <cstdint>\n#include "runtime/cuda/images.h"',
            "const void* keel::kernel_image([[maybe_unused]] std::string_view stem) {",
            *cases,
            "return nullptr;\n}",
            f'std::string_view keel::kernel_build_id() {{ return "{digest.hexdigest()[:16]}"; }}\n',
        ]
    )


def stamp_source() -> str:
    """Exports the stamp, so that no linker drops it."""
    stamp = runpy.run_path(str(ROOT / "keel_attention/freshness.py"))["source_stamp"](ROOT).decode()
    return f'#include <Python.h>\nextern "C" Py_EXPORTED_SYMBOL const char keel_source_stamp[] = "{stamp}";\n'


if __name__ == "__main__":
    output, *inputs = map(Path, sys.argv[1:])
    output.write_text(images_source(inputs) if output.stem == "images" else stamp_source(), encoding="ascii")
