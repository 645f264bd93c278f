"""One commit of a model on the Hugging Face hub, and the hub's cache of it."""

import contextlib
import uuid
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import tqdm


class AbsentError(FileNotFoundError):
    """The hub answered 404 for a file. No other failure says that a file does not exist."""


class Repository:
    """The commit that `revision` names when this is made, from which every file then comes.

    The hub is asked about `anchor`, a file that the repository should have. If it gives no answer,
    the commit is the one that the cache remembers, and only cached files are used.
    """

    def __init__(self, name: str, revision: str | None, anchor: str) -> None:
        self.name, self._revision = name, revision or "main"
        self.unreachable: str | None = None  # why, as in "the hub {unreachable}"
        try:
            # A download would point the cache's branch at a commit that is not cached yet.
            url = hf_hub_url(name, anchor, revision=self._revision)
            commit = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
        except (errors.HFValidationError, errors.EntryNotFoundError, errors.RevisionNotFoundError):
            commit = None  # the download below says which
        except (errors.HTTPError, OSError) as error:
            cached = try_to_load_from_cache(name, anchor, revision=self._revision)
            if not isinstance(cached, str | None):  # the cache's record of a 404
                raise AbsentError(f"{name} has no {anchor}") from error
            commit = cached and Path(cached).parent.name
            self.unreachable = _reason(error) if commit else None
        self.folder = _download(name, anchor, commit or self._revision).parent
        self._commit, self._cache = self.folder.name, self.folder.parents[1]

    def knows(self, filename: str) -> bool:
        """Whether the cache has this file, or a record that the commit does not."""
        return try_to_load_from_cache(self.name, filename, revision=self._commit) is not None

    def fetch(self, filename: str) -> bool:
        """Puts a file into `folder`, and returns whether the commit has it."""
        if not self.knows(filename):
            if self.unreachable:
                raise not_cached(self.name, filename, self.unreachable)
            try:
                _download(self.name, filename, self._commit)
            except AbsentError:
                # The library records only the 404s that name a commit, which a mirror's may not.
                _write(self._cache / ".no_exist" / self._commit / filename, "")
        return (self.folder / filename).is_file()

    def remember(self, *, is_whole: bool) -> None:
        """Makes this the revision's commit when offline, unless an older one is better cached."""
        ref = self._cache / "refs" / self._revision
        old = ref.read_text().strip() if ref.is_file() else None
        if self._commit in (self._revision, old):
            return
        had = (self._cache / "snapshots" / old).glob("*") if old else ()
        if is_whole or all((self.folder / path.name).exists() for path in had):
            _write(ref, self._commit)


def not_cached(name: str, filename: str, reason: str) -> ConnectionError:
    return ConnectionError(
        f"{name!r} is not a folder, its {filename} is not cached, and the hub {reason}. "
        "Check the name, the connection and HF_HUB_OFFLINE, or pass a local folder"
    )


def _write(path: Path, text: str) -> None:
    """Adds a record to the cache. One that is read-only still serves the files that it has."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
        draft.write_text(text)
        draft.replace(path)  # other processes may be reading it


def _status(error: BaseException | None) -> int | None:
    answer = getattr(error, "response", None)
    return None if answer is None else answer.status_code


def _reason(error: BaseException | None) -> str:
    return "is offline or out of reach" if _status(error) is None else f"said {_status(error)}"


class _Progress(tqdm):
    """The hub's progress bar, which would otherwise hide where there is no terminal."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": False, "leave": False})


def _download(name: str, filename: str, revision: str) -> Path:
    """Fetches one file, with a progress bar, or takes it from the hub's cache."""
    try:
        return Path(hf_hub_download(name, filename, revision=revision, tqdm_class=_Progress))
    except errors.HFValidationError as error:
        raise FileNotFoundError(
            f"{name!r} is neither an existing folder nor a hub name such as 'owner/model'"
        ) from error
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name!r} is neither a folder nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(
            f"{name} has no revision {revision!r}. Give one of its branches, tags or commits"
        ) from error
    except errors.EntryNotFoundError as error:
        if isinstance(error, errors.LocalEntryNotFoundError) and _status(error.__cause__) != 404:
            where = filename if revision == "main" else f"{filename} of revision {revision}"
            raise not_cached(name, where, _reason(error.__cause__)) from error
        raise AbsentError(f"{name} has no {filename}") from error
    except errors.HfHubHTTPError as error:
        raise ConnectionError(
            f"the hub answered {error.response.status_code} for {filename} of {name}. "
            "Check the name and HF_TOKEN, or try again later"
        ) from error
    except errors.HTTPError as error:  # the base of its HTTP client's errors, and no OSError
        raise ConnectionError(
            f"the download of {filename} of {name} failed: {error}. "
            "Check the connection and any proxy, and try again"
        ) from error
