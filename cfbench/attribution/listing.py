"""What methods declare, as the table that `cfbench ls methods` and the docs show."""

from collections.abc import Mapping

from cfbench.attribution.registry import MODELS, PREDICTORS, Method
from cfbench.patching.architectures import ENCODERS, KNOWN

_GROUPS = {PREDICTORS: "any", MODELS: "models", KNOWN: "known architectures", ENCODERS: "known encoders"}


def method_listing(methods: Mapping[str, Method]) -> list[list[str]]:
    """A header, then a row for each."""
    rows = [
        [name, f"{method.summary} {method.notice}".strip(), method.citation, _options(method), _predictors(method)]
        for name, method in sorted(methods.items())
    ]
    return [["method", "description", "citation", "options", "predictors"], *rows]


def _options(method: Method) -> str:
    shown = (
        one.name if one.default is one.empty or one.default is None else f"{one.name}={one.default}"
        for one in method.parameters.values()
    )
    return ", ".join(shown)


def _predictors(method: Method) -> str:
    names = method.architectures or method.predictors
    return _GROUPS.get(names) or ", ".join(names)
