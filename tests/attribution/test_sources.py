import json
from pathlib import Path

import tiny

from cfbench.attribution.choosing import choose_methods, chosen_method, read_source
from cfbench.attribution.registry import find_methods
from cfbench.attribution.truth import TRUTH
from cfbench.config.profile import load_profile
from cfbench.config.settings import parse_names
from cfbench.core.digests import digest

FOLDER = Path(__file__).parents[2] / "methods"
RECORDED = json.loads((FOLDER / "sources.json").read_bytes())


def chosen(text):
    return choose_methods(parse_names([text]), find_methods([Path()]), load_profile("small"), tiny.DEMO)[0]


def test_built_in_methods_that_a_file_imports_are_part_of_its_source():
    Path("mine.py").write_text(text := "import os, yaml\nfrom cfbench.methods.kernelshap import regress")
    source = read_source(Path("mine.py"))
    assert source.digest == digest(*sorted([text, RECORDED["kernelshap.py"]["recorded_text"]]))
    assert source.libraries.keys() == {"yaml", "numpy", "pydantic"} and all(source.libraries.values())


def test_a_library_that_pip_installed_into_any_folder_counts_by_its_version(monkeypatch):
    files = {
        "scaling/__init__.py": "FACTOR = 2",
        "scaling-1.5.dist-info/METADATA": "Metadata-Version: 2.1\nName: scaling\nVersion: 1.5\n",
        "scaling-1.5.dist-info/RECORD": "scaling/__init__.py,,\n",
        "scale.py": "own = 1",
        "scale.egg-info/PKG-INFO": "Metadata-Version: 2.1\nName: scale\nVersion: 0.1\n",
        "scale.egg-info/SOURCES.txt": "scale.py\n",
    }
    for name, content in files.items():
        (path := Path("target", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    monkeypatch.syspath_prepend(Path("target").resolve())
    Path("mine.py").write_text(text := "import scaling, scale")
    assert read_source(Path("mine.py")) == (digest(*sorted([text, "own = 1"])), {"scaling": "1.5"})


def test_a_method_behind_another_decorator_changes_with_its_own_file():
    Path("wrapping.py").write_text("def wrapped(function):\n    return lambda item: function(item)")
    text = (
        "from cfbench import method\nfrom wrapping import wrapped\n@method('mine')\n@wrapped\ndef mine(item): return "
    )
    Path("mine.py").write_text(f"{text}1")
    first = chosen("mine").identity
    Path("mine.py").write_text(f"{text}22")
    assert chosen("mine").identity != first


def test_a_file_that_an_option_names_counts_by_its_content():
    Path("mine.py").write_text("from cfbench import method\n@method('mine')\ndef mine(item, probe: str): pass")
    found = []
    for content in "aab":
        Path("probe.pt").write_text(content)
        found.append(chosen("mine:probe=probe.pt").depends_on)
    assert found[0] == found[1] != found[2]


def test_the_recorded_digests_are_those_of_the_files():
    """After an edit that keeps a method's scores, renew `shipped` alone.

    After an edit that changes scores, delete `recorded_text` and renew `recorded_as` too.
    """
    for name, entry in RECORDED.items():
        assert digest((FOLDER / name).read_text(encoding="utf-8")) == entry["shipped"], name
        assert read_source(FOLDER / name).digest == entry["recorded_as"], name


def test_the_true_ranking_keeps_its_released_identity():
    truth = chosen_method("truth", TRUTH, {"noise": 0.0})
    assert truth.identity == {"name": "truth", "version": 1, "source": "28b71cbe2b1aa112", "options": {"noise": 0.0}}
    assert truth.depends_on.keys() == {"numpy"}


def test_a_users_copy_of_a_released_file_that_imports_another_keeps_its_identity():
    Path("mine.py").write_text(RECORDED["ime.py"]["recorded_text"], encoding="utf-8")  # it imports from lime.py
    source = read_source(Path("mine.py"))
    assert source.digest == "1867d0494f39fc35" and source.libraries.keys() == {"numpy", "pydantic", "sklearn"}


def test_a_touched_built_in_file_keeps_its_released_identity_and_a_users_edit_does_not():
    assert chosen("kernelshap").identity["source"] == "7dcf0953caa68b98" and chosen("kernelshap").is_built_in
    Path("mine.py").write_text(find_methods()["kernelshap"].file.read_text().replace('"kernelshap"', '"mine"'))
    assert chosen("mine").identity["source"] != "7dcf0953caa68b98" and not chosen("mine").is_built_in
