"""Records what release 0.1.0 (commit 646c5a9) stores and answers, into the folder `recorded`.

    git worktree add ../release 646c5a9
    .venv/bin/pip install --no-deps --target ../release-site ../release
    PYTHONPATH=../release-site:tests .venv/bin/python -P -m released.record

Run it only to add a program, and never against later code. It alone may import the release's internals.

`files.tar.xz` holds the inputs, the models without their weights, a cache, results, a board with its suite and pins,
and the site's downloads. `answers.json.xz` holds what `programs.py` returned. Trained weights differ between
processors, so after training they are replaced by numbers that the tests can make again; the folders' names, recipes
and other files are the release's own.
"""

import contextlib
import importlib.metadata
import json
import lzma
import re
import shutil
import tarfile
import tempfile
from pathlib import Path

import pandas
import peft
import safetensors.numpy
import yaml
from released import programs, workspace
from released.workspace import HUB_MODEL, RECORDED, SHAPES, json_lines, run, surroundings

import cfbench

RELEASE = Path(cfbench.__file__).parent
RELEASE_DIGEST = "91d67f01620e59bf"  # of its Python files
LONGEST = '''from cfbench import method


@method("longest")
def longest(item, power: float = 1.0):
    """Longer units first."""
    return [len(unit.text) ** power for unit in item.units]
'''
RULES = 'def predict(texts):\n    return [[0.1, 0.9] if "and" in text.split() else [0.8, 0.2] for text in texts]\n'


def replace_weights(folder):
    for path in Path(folder).glob("*.safetensors"):
        shapes = {name: tensor.shape for name, tensor in sorted(safetensors.numpy.load_file(path).items())}
        path.with_suffix(SHAPES).write_text(json.dumps(shapes))
        workspace.write_weights(path.with_suffix(SHAPES))


def write_models():
    from cfbench.checking.tiny_models import tiny_model

    kinds = {"classifier": ("distilbert", None), "masked": ("distilbert", "masked"), "causal": ("gpt2", None)}
    for name, kind in kinds.items():
        model, tokenizer = tiny_model(*kind)
        model.save_pretrained(f"models/{name}")
        tokenizer.save_pretrained(f"models/{name}")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=2, task_type="CAUSAL_LM", fan_in_fan_out=True))
    adapted.peft_config["default"].base_model_name_or_path = "models/causal"
    adapted.save_pretrained("models/adapter")
    for folder in Path("models").iterdir():
        replace_weights(folder)
    workspace.publish(Path("models/masked"))


def write_inputs():
    training = {"steps": 2, "batch_size": 4}
    shared = {
        "limit": 3,
        "editors": {
            "causal": {"kind": "causal", "model": "models/causal", "training": training},
            "cmlm": {"kind": "cmlm", "model": HUB_MODEL, "training": training},
            "prompted": {"kind": "prompted", "model": HUB_MODEL},
        },
        "generators": {
            "mlm": {"model": "models/masked"},
            "tuned-mlm": {"model": "models/masked"},
            "cmlm": {"kind": "cmlm", "model": HUB_MODEL, "training": training},
        },
        "strategies": ["causal", "cmlm", "prompted", "erase", "unk", "mask", "att-zero"],
    }
    predictors = {
        "classifier": {"model": "models/classifier"},
        "causal": {"model": "models/causal", "prompt": "chat", "calibration_texts": 4},
        "trained": {"model": HUB_MODEL, "training": training},
    }
    files = {f"{name}.yaml": {"profile": name, "predictor": own} | shared for name, own in predictors.items()}
    files["options.yaml"] = {"profile": "classifier.yaml", "seed": 3}
    runs = [{"task": "demo", "profile": "classifier.yaml", "methods": ["gradnorm2", "random"]}]
    files["tiny.yaml"] = {"suite": "tiny", "version": 1, "limit": 3, "strategies": ["prompted", "erase"], "runs": runs}
    for name, content in files.items():
        Path(name).write_text(yaml.safe_dump(content))

    frame = pandas.DataFrame(json_lines((RELEASE / "tasks/demo/train.jsonl").read_text("utf-8"))[::6])
    frame.to_csv("reviews.csv", index=False)
    frame.to_excel("reviews.xlsx", sheet_name="reviews", index=False)
    stars = frame.assign(text=frame["text"] + " Café.", label=frame["label"].map({"negative": 1, "positive": 5}))
    stars.to_csv("bare.csv", index=False, header=False, encoding="cp1252")
    pairs = {"premise": frame["text"], "hypothesis": "It is a good film.", "label": frame["label"]}
    pandas.DataFrame(pairs).to_csv("pairs.csv", index=False)
    for folder in ("mine", "copied", "data"):
        Path(folder).mkdir()
    Path("mine/longest.py").write_text(LONGEST)
    Path("rules.py").write_text(RULES)
    Path("board.md").write_text("<!-- leaderboard -->\n<!-- /leaderboard -->\n")
    for path in (RELEASE / "methods").glob("[!_]*.py"):
        Path("copied", path.name).write_text(re.sub(r'(@method\(\s*")', r"\1copied-", path.read_text("utf-8")))
    with Path("words.jsonl").open("w") as scored:
        for row in json_lines(run("export --task demo --profile classifier.yaml")):
            spans = [word.span() for word in re.finditer(r"\S+", row["fields"]["text"])]
            print(json.dumps({"id": row["id"], "units": spans, "scores": [b - a for a, b in spans]}), file=scored)


def write_stored():
    from cfbench.models.files import folder_digest

    run("train editor --task demo --profile classifier.yaml --strategy causal,cmlm")
    run("train predictor --task demo --profile trained.yaml")
    for path in Path("cache/trained").glob("*/cfbench.json"):
        replace_weights(path.parent)
        files = folder_digest(path.parent, without=path.name)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"files": files}, indent=2))
    for name, line in programs.STORED_RUNS.items():
        run(f"{line} --output results/{name}")
    run(f"{programs.STORED_DETECTION} --output detection")
    run("submit results/suite --suite tiny.yaml --tuned-on nothing --pin")
    run("leaderboard leaderboard/results --output downloads")
    for path in Path("downloads").rglob("*.*"):
        if path.suffix not in (".csv", ".json"):
            path.unlink()


def pack():
    def keep(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        return None if member.name.endswith((".safetensors", ".lock", "__pycache__")) else member

    shutil.rmtree("hub")
    with tarfile.open(RECORDED / "files.tar.xz", "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=keep)


def main():
    from cfbench.digests import digest

    found = digest(sorted(path.read_text("utf-8") for path in RELEASE.rglob("*.py")))
    assert found == RELEASE_DIGEST, f"{RELEASE} is not the release: its digest is {found}."
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), surroundings("cache"):
        write_models()
        write_inputs()
        write_stored()
        pack()
    answers = {}
    for name, program in programs.PROGRAMS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), surroundings("empty-cache"):
            workspace.unpack()
            answers[name] = workspace.plain(program())
        print(name)
    (RECORDED / "answers.json.xz").write_bytes(lzma.compress(json.dumps(answers, indent=1).encode()))
    in_keys = ("torch", "transformers", "tokenizers", "numpy", "pydantic", "scikit-learn")
    versions = {name: importlib.metadata.version(name) for name in in_keys}
    (RECORDED / "versions.json").write_text(json.dumps(versions, indent=1) + "\n")


if __name__ == "__main__":
    main()
