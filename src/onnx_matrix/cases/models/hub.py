"""Models on the Hugging Face Hub: `hf://[TYPE/]org/repo[@revision]/path.onnx`."""

import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.system.cache import claim_entry, get_cache_directory
from onnx_matrix.system.errors import UsageError

# huggingface_hub is slow to import, so only the functions that need it do so.
SCHEME = "hf://"


class Address(NamedTuple):
    """The location of one file on the Hub."""

    repository: str
    revision: str
    file: str
    repository_type: str = "model"

    @property
    def cache_directory(self) -> Path:
        """The directory that this revision's files are downloaded to."""
        # The Hub's cache uses symbolic links, which runtimes reject for external data.
        prefix = "" if self.repository_type == "model" else f"{self.repository_type}s/"
        name = quote(f"{prefix}{self.repository}@{self.revision}", safe="@")
        return get_cache_directory() / "hub" / name


def parse_address(text: str) -> Address:
    """Parse the hf:// URL `text`. Raise UsageError unless it names an .onnx file."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import parse_hf_uri

    message = f'"{text}" is no address such as hf://org/repo/onnx/model.onnx'
    try:
        uri = parse_hf_uri(text)
    except ValueError as error:
        raise UsageError(f"{message}: {error}") from error
    if uri.is_bucket:
        raise UsageError(f"{message}: buckets are not supported. Download the file first.")
    if not uri.path_in_repo.casefold().endswith(".onnx") or ".." in uri.path_in_repo.split("/"):
        raise UsageError(message)
    return Address(uri.id, uri.revision or "main", uri.path_in_repo, uri.type)


def download(address: Address) -> Path:
    """Download `address` unless it is cached, and return its path.

    Raise BrokenCaseError if the download fails.
    """
    import huggingface_hub

    _limit_metadata_timeout()
    try:
        return Path(
            huggingface_hub.hf_hub_download(
                address.repository,
                address.file,
                repo_type=address.repository_type,
                revision=address.revision,
                local_dir=claim_entry(address.cache_directory),
            )
        )
    except Exception as error:
        message = f"could not fetch {address.file} from {address.repository}"
        raise BrokenCaseError.wrap_error(error, message) from error


def get_download_size(address: Address) -> int | None:
    """Return the size of the file at `address`: 0 if it is cached, None if it is unknown."""
    if (address.cache_directory / address.file).exists():
        return 0
    import huggingface_hub

    url = huggingface_hub.hf_hub_url(
        address.repository,
        address.file,
        repo_type=address.repository_type,
        revision=address.revision,
    )
    try:
        return huggingface_hub.get_hf_file_metadata(url, timeout=_limit_metadata_timeout()).size
    except Exception:
        return None


def _limit_metadata_timeout() -> int:
    """Limit HF_HUB_ETAG_TIMEOUT to a day, and return it. httpcore2 2.19 overflows at 25 days."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    return constants.HF_HUB_ETAG_TIMEOUT
