"""Which faults of a store may pass, and what the others mean."""

import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ...episodes.errors import DatasetError, mismatch
from ...episodes.outages import outage
from .client import Client, Replaced, Unsuitable
from .secrets import scrubbed

WAITS = (0.1, 0.3, 1.0, 3.0, 8.0)
# After it has given up, other reads fail at once for so long, and do not each wait in turn.
DOWN_SECONDS = 2.0
_NO_ACCESS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "GatedRepoError")
_MALFORMED = ("ParamValidationError", "BadZipFile", "ReadError")
_CHECK_ACCESS = "Check the key and secret or the token, in `storage_options` or the environment."

Result = TypeVar("Result")


class Retrying:
    """Every request to one store. Whatever fails for good becomes a `DatasetError`."""

    def __init__(self, client: Client) -> None:
        self._client, self._down_until = client, 0.0
        self._fault = ""

    def __reduce__(self) -> tuple[type, tuple[Client]]:
        return Retrying, (self._client,)

    def __call__(
        self, where: str, request: Callable[[], Result], is_listed: bool = False
    ) -> Result:
        """`is_listed` if the object was there when the run began."""
        is_down = time.monotonic() < self._down_until
        for wait in () if is_down else (*WAITS, None):
            try:
                return request()
            except DatasetError:
                raise
            except Exception as error:  # Each client has errors of its own.
                said = scrubbed(
                    " ".join(f"{type(error).__name__}: {error}".split()), self._client.options
                )
                verdict = _lasting(error, is_listed, said)
            if verdict is None and wait is not None:
                time.sleep(wait * random.SystemRandom().uniform(0.5, 1))
                continue
            if verdict is None:
                self._down_until = time.monotonic() + DOWN_SECONDS
                found = f"none in {len(WAITS) + 1} tries ({said})"
                verdict = (
                    "an answer",
                    found,
                    "Check the connection and the endpoint, and start again.",
                )
            self._fault = str(mismatch(where, "store", *verdict))
            break
        raise outage(self._fault)


def _lasting(error: Exception, is_listed: bool, said: str) -> tuple[str, str, str] | None:
    """What was expected and found, and the fix, unless the fault may pass."""
    statuses, kinds = set(map(_status, _causes(error))), {type(e).__name__ for e in _causes(error)}
    if statuses & {408, 429} or max(statuses) >= 500:
        return None
    is_absent = isinstance(error, FileNotFoundError) or 404 in statuses
    if isinstance(error, Replaced) or statuses & {412, 416} or (is_absent and is_listed):
        fix = "Start again to use the data as it is now."
        return "the object that this run started with", "that it was replaced or removed since", fix
    is_refused = isinstance(error, PermissionError) or "Forbidden: " in said  # As gcsfs has it.
    if is_refused or statuses & {401, 403} or kinds.intersection(_NO_ACCESS):
        return (
            "access",
            f"that the credentials are wrong, absent or not enough ({said})",
            _CHECK_ACCESS,
        )
    if is_absent:
        fix = "Check its name and the endpoint, and for a private one the credentials."
        return "a bucket or repository", f"that it does not exist ({said})", fix
    if isinstance(error, Unsuitable):
        return "one that tells versions apart", f"that {error}", "Copy the data to a disk."
    if (
        isinstance(error, ImportError | TypeError | ValueError | NotImplementedError)
        or kinds.intersection(_MALFORMED)
        or max(statuses) >= 400
    ):
        return "a URL and `storage_options` that fsspec takes", said, "Correct them."
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int:
    """The HTTP status, wherever botocore, aiohttp, gcsfs or the Hub's client keeps it."""
    if isinstance(reply := getattr(error, "response", None), dict):
        return reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    # aiohttp's `code` is 400 for a cut body too.
    own = getattr(error, "code" if type(error).__name__ == "HttpError" else "status", 0)
    return getattr(reply, "status_code", 0) or (own if isinstance(own, int) else 0)
