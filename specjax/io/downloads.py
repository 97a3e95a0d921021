"""Public data files, pinned by the digest of their unpacked content."""

import hashlib
from pathlib import Path

from specjax.io.errors import UserError, require
from specjax.io.files import open_bytes, replacing


def check_digest(path: Path, sha256: str, origin: object) -> None:
    with open_bytes(path) as stream:
        found = hashlib.file_digest(stream, "sha256").hexdigest()
    require(found == sha256, f"{origin} has the SHA-256 digest {found}, not the pinned {sha256}.")


def download(url: str, sha256: str, path: Path, remedy: str) -> Path:
    """Fetches `url` to `path`, unless it is there already. A wrong or partial file is not kept."""
    if path.exists():
        check_digest(path, sha256, path)
        return path
    import httpx2

    from specjax.io.http import open_client

    with replacing(path) as scratch, scratch.open("wb") as file:
        try:  # A redirect is safe here: no key is sent, and the digest decides.
            with open_client(url, timeout=60).stream("GET", url, follow_redirects=True) as reply:
                status = f"HTTP {reply.status_code}: {reply.reason_phrase}"
                require(reply.is_success, f"{url} cannot be fetched ({status}). {remedy}")
                file.writelines(reply.iter_bytes())
        except httpx2.RequestError as error:
            raise UserError(f"{url} cannot be fetched ({error}). {remedy}") from None
        file.flush()
        check_digest(scratch, sha256, url)
    return path
