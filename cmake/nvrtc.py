"""Compiles a file of kernels to a fat binary with NVRTC, which unlike nvcc needs no host compiler.

`nvrtc.py CUDA IMAGE SOURCE TARGETS [OPTION...]`. CUDA holds NVIDIA's wheels, and TARGETS is like `sm_80,compute_80`.
"""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

NATIVE = Path(__file__).resolve().parent.parent / "native"

# NVRTC takes the table of variants for device code, which has no `throw`. A trap fails a consteval function as well.
OPTIONS = ("-std=c++20", "-Iinclude", "-Iinclude/cccl", "-default-device", "-Dthrow=for(;;__trap())(void)")
# It holds shared addresses in 64 bits, where nvcc takes 32. At ptxas's default level portable_64 then spills on sm_80.
TARGET_OPTIONS = {"sm_80": ("-Xptxas=--register-usage-level=6",)}
# NVRTC has no standard library. NVIDIA's libcu++ stands in, but has no string_view in CUDA 13.0.
FROM_LIBCUDACXX = "array bit cfloat climits cmath concepts cstddef cstdint cstring limits type_traits utility"
STRING_VIEW = """#pragma once
namespace std {
struct string_view {
  const char* text;
  constexpr string_view(const char* text) : text(text) {}
  constexpr bool operator==(string_view other) const {
    int i = 0;
    while (text[i] != 0 && text[i] == other.text[i]) ++i;
    return text[i] == other.text[i];
  }
};
}
"""


def load(cuda: Path, name: str) -> ctypes.CDLL:
    """The shortest name is the library itself, and not its `alt` twin."""
    pattern = f"bin/x86_64/{name}*.dll" if os.name == "nt" else f"lib/lib{name}*.so.*"
    return ctypes.CDLL(min(map(str, cuda.glob(pattern)), key=len))


class Library:
    """NVRTC or nvFatbin, whose functions all start with its name and return a status."""

    def __init__(self, cuda: Path, name: str) -> None:
        self.name = name
        self.library = load(cuda, name.lower())

    def call(self, function: str, *arguments: object) -> None:
        if status := self.library[self.name + function](*arguments):
            describe = self.library[f"{self.name}GetErrorString"]
            describe.restype = c_char_p
            sys.exit(f"{self.name}{function}: {describe(status).decode()}")

    def read(self, handle: c_void_p, get: str, get_size: str = "") -> bytes:
        size = c_size_t()
        self.call(get_size or f"{get}Size", handle, byref(size))
        data = ctypes.create_string_buffer(size.value)
        self.call(get, handle, data)
        return data.raw


def strings(texts: list[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def headers() -> dict[str, str]:
    """Keel's own are given by content too, so that NVRTC need not open a path that may have any letters in it."""
    found = {"string_view": STRING_VIEW}
    for name in FROM_LIBCUDACXX.split():
        found[name] = f"#pragma once\n#include <cuda/std/{name}>\nnamespace std {{ using namespace cuda::std; }}\n"
    for path in [*NATIVE.glob("kernels/**/*.h"), *NATIVE.glob("kernels/**/*.cuh")]:
        found[path.relative_to(NATIVE).as_posix()] = path.read_text(encoding="utf-8")
    return found


def compile_for(nvrtc: Library, source: Path, target: str, options: list[str]) -> bytes:
    """Machine code for an sm_ target, and PTX for a compute_ one."""
    program, included = c_void_p(), headers()
    contents, names = strings([*included.values()]), strings([*included])
    nvrtc.call("CreateProgram", byref(program), source.read_bytes(), source.name.encode(), len(names), contents, names)
    options = [*OPTIONS, f"-arch={target}", *TARGET_OPTIONS.get(target, ()), *options]
    try:
        nvrtc.call("CompileProgram", program, len(options), strings(options))
    finally:
        sys.stderr.buffer.write(nvrtc.read(program, "GetProgramLog").rstrip(b"\0"))
    code = nvrtc.read(program, "GetCUBIN" if target.startswith("sm_") else "GetPTX")
    nvrtc.call("DestroyProgram", byref(program))
    return code


def fat_binary(cuda: Path, source: Path, targets: list[str], options: list[str]) -> bytes:
    os.chdir(cuda)
    load(cuda, "nvrtc-builtins")  # NVRTC asks for it by name, and Windows does not look beside NVRTC.
    nvrtc, packer, image = Library(cuda, "nvrtc"), Library(cuda, "nvFatbin"), c_void_p()
    packer.call("Create", byref(image), strings(["-64", "-compress-all"]), c_size_t(2))
    for target in targets:
        code = compile_for(nvrtc, source, target, options)
        kind, number = target.split("_")
        entry = (image, code, c_size_t(len(code)), number.encode(), source.name.encode())
        if kind == "sm":
            packer.call("AddCubin", *entry)
        else:
            packer.call("AddPTX", *entry, b"")
    return packer.read(image, "Get", "Size")


if __name__ == "__main__":
    cuda, image, source = (Path(word).resolve() for word in sys.argv[1:4])
    image.write_bytes(fat_binary(cuda, source, sys.argv[4].split(","), sys.argv[5:]))
