"""Fetches the released native module that fits this Python and these sources."""

import hashlib
import http.client
import re
import urllib.request

from .project import MODULE, SetupError, Unavailable, is_stale, setting

CHECKSUMS = "SHA256SUMS"


def fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SetupError(f"Could not download {url}: {error}") from error


def download() -> None:
    """The module that is there is replaced only by one that has passed every check."""
    address, version = setting("release-address"), setting("version")
    if not address:
        raise Unavailable("There is nothing to download: pyproject.toml names no release-address.")
    release = f"{address.rstrip('/')}/v{version}"
    listing = fetch(f"{release}/{CHECKSUMS}").decode("utf-8-sig", "replace")
    checksums = {name: checksum.lower() for checksum, name in re.findall(r"([0-9a-fA-F]{64}) [ *](\S+)", listing)}
    if MODULE.name not in checksums:
        raise Unavailable(f"{release}/{CHECKSUMS} lists no binary for this Python and platform ({MODULE.name}).")

    print(f"Downloading {release}/{MODULE.name}")
    binary = fetch(f"{release}/{MODULE.name}")
    if hashlib.sha256(binary).hexdigest() != checksums[MODULE.name]:
        raise SetupError(f"The download does not match its checksum in {CHECKSUMS}, and was discarded. Try again.")
    candidate = MODULE.with_suffix(".part")
    try:
        candidate.write_bytes(binary)
        if is_stale(candidate):
            raise Unavailable(f"Release {version} was built from other sources than these: `git checkout v{version}`.")
        candidate.replace(MODULE)
    except OSError as error:
        raise SetupError(f"Could not write {MODULE}: {error}. If ComfyUI is running, close it first.") from error
    finally:
        candidate.unlink(missing_ok=True)
