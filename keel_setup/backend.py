"""What pip calls to make a wheel. The module is got as install.py gets it, and scikit-build-core packs it."""

from typing import Any

from scikit_build_core import build as packer
from scikit_build_core.build import build_sdist

from .module import provide_module
from .project import MODULE, ROOT

__all__ = ["build_editable", "build_sdist", "build_wheel"]

Config = dict[str, Any] | None


def with_module(config: Config) -> Config:
    provide_module()
    return {**(config or {}), "sdist.include": MODULE.relative_to(ROOT).as_posix()}  # though git ignores it


def build_wheel(wheel_directory: str, config_settings: Config = None, metadata_directory: str | None = None) -> str:
    return str(packer.build_wheel(wheel_directory, with_module(config_settings), metadata_directory))


def build_editable(wheel_directory: str, config_settings: Config = None, metadata_directory: str | None = None) -> str:
    return str(packer.build_editable(wheel_directory, with_module(config_settings), metadata_directory))
