import gc
import sys
import weakref

import pytest

from cfbench.core.memory import importing_torch


class Cycle:
    def __init__(self):
        self.itself = self


def test_only_what_exists_after_the_first_import_is_kept_from_the_collector(monkeypatch):
    with monkeypatch.context() as patches:
        patches.delitem(sys.modules, "torch")
        with importing_torch():
            first = weakref.ref(Cycle())
    with importing_torch():  # a model may be loaded by now, and must still be freed
        later = weakref.ref(Cycle())
    gc.collect()
    assert first() is not None and later() is None and gc.isenabled()


def test_the_collector_is_enabled_again_after_a_failed_import(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(ImportError), importing_torch():
        raise ImportError
    assert gc.isenabled()
