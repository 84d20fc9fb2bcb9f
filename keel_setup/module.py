"""Gets the native module, for install.py and for pip: the one that is there, a released one, or a new build."""

import subprocess
import sys

from .build import build
from .download import download
from .project import MODULE, ROOT, SetupError, Unavailable, setting


def in_package(module: str, function: str) -> list[str]:
    """The command that calls a function of keel_attention in a new process, which a damaged binary cannot hurt."""
    code = f"import sys; sys.path.insert(0, sys.argv[1]); from keel_attention.{module} import {function}; {function}()"
    return [sys.executable, "-c", code, str(ROOT)]


def provide_module() -> None:
    if subprocess.call(in_package("native", "load"), stderr=subprocess.DEVNULL) == 0:
        print(f"{MODULE.name} is up to date.")
        return
    try:
        download()
        return
    except (SetupError, Unavailable) as error:
        no_download = error
    print(f"{no_download}\nBuilding the module instead.")
    try:
        build(with_tests=False)
    except (SetupError, Unavailable) as no_build:
        # A download or a build that broke off is a failure. One that is not to be had is not.
        failed = isinstance(no_download, SetupError) or isinstance(no_build, SetupError)
        raise (SetupError if failed else Unavailable)(
            f"{no_build}\nKeel has no native module, so its nodes use PyTorch attention. To get the INT8 kernels, "
            f"unzip keel-{setting('version')}.zip into custom_nodes in place of this folder."
        ) from no_build
