"""From what was asked for to methods with all their options set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cfbench.attribution.registry import Method
from cfbench.config.choices import Choice
from cfbench.config.profile import Profile
from cfbench.digests import digest
from cfbench.errors import UserError, unknown


@dataclass(frozen=True)
class ChosenMethod:
    label: str
    method: Method
    options: dict[str, Any]
    identity: dict[str, Any]  # taken at once, since the method's file may be edited while the run goes on


def _identity(method: Method, options: dict[str, Any]) -> dict[str, Any]:
    plain = int | float | str | None
    return {
        "name": method.name,
        "version": method.version,
        "source": digest(method.file.read_text(encoding="utf-8", errors="replace")),
        "options": {key: value if isinstance(value, plain) else repr(value) for key, value in options.items()},
    }


def choose_methods(choices: Sequence[Choice], known: dict[str, Method], profile: Profile) -> list[ChosenMethod]:
    if not choices:
        raise UserError(f"No method was named. Give --method with some of: {', '.join(sorted(known))}.")
    chosen = {}
    for asked in choices:
        for choice in [Choice(name) for name in sorted(known)] if asked.label == "all" else [asked]:
            if choice.name not in known:
                raise unknown("method", choice.name, known)
            method = known[choice.name]
            options = method.options(profile.method_options.get(choice.name, {}) | choice.options)
            chosen[choice.label] = ChosenMethod(choice.label, method, options, _identity(method, options))
    return list(chosen.values())
