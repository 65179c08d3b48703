"""Import paths of release 0.1.0 that still work although their modules have moved.

Users copy built-in method files as a starting point, so everything that the released files import must stay
importable. Python asks the finder below only after its own finders have failed, so it slows no other import.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED_MODULES = {
    "cfbench.patching.architectures": "cfbench.models.architectures",
    "cfbench.patching.attention_maps": "cfbench.attribution.hooks",
    "cfbench.patching.decomposition": "cfbench.attribution.decomposition",
    "cfbench.patching.hooks": "cfbench.attribution.hooks",
    "cfbench.patching.rules": "cfbench.attribution.backward_rules",
    "cfbench.perturbing.donors": "cfbench.attribution.donors",
    "cfbench.perturbing.generator": "cfbench.attribution.generator",
    "cfbench.predictors.segments": "cfbench.models.tokens",
}
REMOVED_PACKAGES = ("cfbench.patching", "cfbench.perturbing")


class MovedModuleFinder:
    """Imports a removed package as an empty one, and a moved module as the module at its new path."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in MOVED_MODULES and name not in REMOVED_PACKAGES:
            return None
        # Subclassing importlib.abc.Loader would satisfy the type checker, but that module is slow to import.
        return ModuleSpec(name, self, is_package=name in REMOVED_PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED_MODULES:  # the import statement returns whatever sys.modules then holds
            sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])
