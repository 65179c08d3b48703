"""The error that users are meant to see, and help in wording it."""

import difflib
import re
import textwrap
from collections.abc import Iterable


class UserError(Exception):
    """The input is wrong. The message names the cause and the fix; the command exits with status 2."""


class Stopped(Exception):
    """Something outside ended the run, and the same command will carry on. The exit status is 1."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listing = f"Choose from: {', '.join(choices)}." if choices else "There are none."
    return UserError(f"Unknown {kind} '{name}'.{hint} {listing}")


def brief(error: BaseException) -> str:
    """One line about somebody else's exception, to quote in a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {textwrap.shorten(lines[0], 240)}" if lines else type(error).__name__


def causes(error: BaseException | None) -> list[BaseException]:
    """The error and all behind it: libraries wrap the telling exception in a vague one."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def is_full_disk(error: BaseException) -> bool:
    """By its words, since safetensors and SQLite have error types of their own."""
    words = "No space left on device|Disk quota exceeded|File too large|disk is full|not enough space"
    return any(re.search(words, str(cause)) for cause in causes(error))
