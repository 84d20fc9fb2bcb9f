"""Keel's command line, to be run by path: ComfyUI's portable Python ignores the working directory and PYTHONPATH."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    runpy.run_module("keel_attention", run_name="__main__")
