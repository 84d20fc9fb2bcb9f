"""Fetches the released native module that fits this Python and these sources."""

import hashlib
import http.client
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable

from .project import MODULE, ROOT, SetupError, Unavailable, has_sources, is_stale, setting, source_tag, version_tag

CHECKSUMS = "SHA256SUMS"
PAUSES = (1, 2, 4, 8, 16)  # Seconds before each further attempt, unless the server names its own.
LONGEST_PAUSE = 60


def releases_of(remote: str) -> str:
    """Where the forge of this Git remote serves its releases, without any login. A folder has no such place."""
    if web := re.fullmatch(r"(https?://)(?:[^/]*@)?(.+)", remote):
        repository = web[1] + web[2]
    elif ssh := re.fullmatch(r"ssh://(?:[^/]*@)?([^/:]+)(?::\d+)?/(.+)|(?:[^/]*@)?([\w.-]{2,}):(?!//)/?(.+)", remote):
        repository = "https://" + "/".join(filter(None, ssh.groups()))
    else:
        return ""
    return f"{repository.rstrip('/').removesuffix('.git')}/releases/download"


def release_address() -> str:
    """Git's file is read, since git may not be on PATH, and would answer for ComfyUI in a folder that is no clone."""
    if address := setting("release-address"):
        return address.rstrip("/")
    config = ROOT / ".git/config"
    text = config.read_text(encoding="utf-8-sig", errors="replace") if config.is_file() else ""
    origin = re.search(r'^\[remote "origin"\].*\n(?:(?!\[).*\n)*?\s*url\s*=\s*"?([^"\s]+)', text, re.MULTILINE)
    return releases_of(origin[1]) if origin else ""


def fetch(url: str, is_whole: Callable[[bytes], object], flaw: str) -> bytes | None:
    """None if the server has no such file. What may pass is tried again: a busy server, a cut or spoilt download."""
    for pause in (*PAUSES, None):
        wanted = ""
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = bytes(response.read())
            if is_whole(content):
                return content
            problem = flaw
        except urllib.error.HTTPError as error:
            if error.code == http.client.NOT_FOUND:
                return None
            problem, wanted = str(error), error.headers.get("Retry-After", "")
            if error.code < 500 and error.code not in (http.client.REQUEST_TIMEOUT, http.client.TOO_MANY_REQUESTS):
                break
        except (ValueError, http.client.InvalidURL) as error:
            problem = str(error)
            break
        except (OSError, http.client.HTTPException) as error:
            problem = str(error)
        if pause is not None:
            seconds = min(int(wanted), LONGEST_PAUSE) if wanted.isdecimal() else pause
            print(f"{url}: {problem}. Trying again in {seconds} s.")
            time.sleep(seconds)
    raise SetupError(f"Could not download {url}: {problem}.")


def checksums(listing: bytes) -> dict[str, str]:
    entries = re.findall(r"([0-9a-fA-F]{64}) [ *](\S+)", listing.decode("utf-8-sig", "replace"))
    return {name: checksum.lower() for checksum, name in entries}


def find_release() -> tuple[str, str]:
    """The address of a release and the checksum of its binary. A copy without sources has only its version to go by."""
    address = release_address()
    if not address:
        raise Unavailable("There is nothing to download: this is no clone of a server, and has no release-address.")
    tags = [source_tag(), version_tag()] if has_sources() else [version_tag()]
    for release in (f"{address}/{tag}" for tag in tags):
        if (listing := fetch(f"{release}/{CHECKSUMS}", checksums, "it is no list of checksums")) is None:
            continue
        if checksum := checksums(listing).get(MODULE.name):
            return release, checksum
        raise Unavailable(f"{release}/{CHECKSUMS} lists no binary for this Python and platform ({MODULE.name}).")
    raise Unavailable(f"{address} has no release {' or '.join(tags)}. That of a new commit may still be building.")


def download() -> None:
    """The module that is there is replaced only by one that has passed every check."""
    release, checksum = find_release()
    print(f"Downloading {release}/{MODULE.name}")
    mismatch = f"it does not match its checksum in {CHECKSUMS}"
    binary = fetch(f"{release}/{MODULE.name}", lambda data: hashlib.sha256(data).hexdigest() == checksum, mismatch)
    if binary is None:
        raise SetupError(f"{release} lists {MODULE.name}, but the server does not have it (404).")
    candidate = MODULE.with_suffix(".part")
    try:
        candidate.write_bytes(binary)
        if is_stale(candidate):
            tag = release.rpartition("/")[2]
            raise Unavailable(f"Release {tag} was built from other sources than these: `git checkout {tag}`.")
        candidate.replace(MODULE)
    except OSError as error:
        raise SetupError(f"Could not write {MODULE}: {error}. If ComfyUI is running, close it first.") from error
    finally:
        candidate.unlink(missing_ok=True)
