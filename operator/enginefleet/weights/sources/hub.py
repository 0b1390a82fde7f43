"""`hf://ORG/MODEL[@REVISION]`: a model on the Hugging Face Hub, or on the mirror in HF_ENDPOINT."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from huggingface_hub.file_download import repo_folder_name

from enginefleet.api.errors import CorruptCheckpointError, SourceUnavailableError
from enginefleet.api.names import CACHE_ENV
from enginefleet.weights.sources.checksums import Checksum, mismatches
from enginefleet.weights.sources.origin import Entry

_ABANDONED_SECONDS = 3600


class Commit:
    def __init__(self, repository: str, revision: str | None, cache: Path) -> None:
        with _explained():
            info = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=30)
        self.pinned = f"{repository}@{info.sha}"
        self._repository, self._commit, self._cache = repository, info.sha, cache
        self._files = {each.rfilename: each for each in info.siblings or () if "/" not in each.rfilename}

    def entries(self) -> dict[str, Entry]:
        return {name: Entry(name, file.size or 0, str(self._commit)) for name, file in self._files.items()}

    def peek(self, entry: Entry) -> Path:
        return self.get([entry]) / entry.name

    def get(self, entries: Sequence[Entry]) -> Path:
        names = [entry.name for entry in entries]
        with _explained(), ThreadPoolExecutor(8) as pool:
            folder = list(pool.map(self._download, names))[-1].parent
        # The hub's library compares only sizes, and trusts whatever is in its cache.
        if wrong := mismatches(folder, {name: each for name in names if (each := self._checksum(name))}):
            for name in wrong:
                self.discard(name)
            raise CorruptCheckpointError(f"{wrong[0]} does not match the hub's checksum")
        return folder

    def discard(self, name: str) -> None:
        link = self._download(name)
        link.resolve().unlink(missing_ok=True)
        link.unlink(missing_ok=True)

    def _download(self, name: str) -> Path:
        return Path(hf_hub_download(self._repository, name, revision=self._commit, cache_dir=self._cache))

    def _checksum(self, name: str) -> Checksum | None:
        file = self._files[name]
        if file.lfs:
            return Checksum("sha256", file.lfs.sha256)
        known = file.blob_id and file.size is not None
        return Checksum("sha1", str(file.blob_id), f"blob {file.size}\0".encode()) if known else None


def locate(location: str, scratch: Path) -> Commit:
    repository, _, revision = location.partition("@")
    cache = Path(os.environ.get(CACHE_ENV, scratch))
    # The library resumes no file that a killed process left, and never removes one. Pods may share the cache.
    oldest = time.time() - (0 if cache == scratch else _ABANDONED_SECONDS)
    for path in (cache / repo_folder_name(repo_id=repository, repo_type="model")).glob("blobs/*.incomplete"):
        with suppress(OSError):
            if path.stat().st_mtime <= oldest:
                path.unlink()
    return Commit(repository, revision or None, cache)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise SourceUnavailableError(
            "the model is gated: ask for access on the hub, and name a token of that account in "
            "spec.model.tokenSecret"
        ) from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        # The hub answers alike for a model that does not exist and one that the caller may not see.
        hint = (
            ": there is no such model or revision, or it needs spec.model.tokenSecret" if status < 429 else ""
        )
        raise SourceUnavailableError(f"the hub answered {status}{hint}") from error
