"""Programs that a user of release 0.1.0 could have written. They use only the command line and documented names.

`record.py` ran them on the release, and the tests run them on today's code. Each runs in an unpacked workspace and
returns its answers. Do not adapt one to a change in cfbench: a program that no longer works is a broken promise.
"""

import ast
import csv
import importlib
import inspect
import json
import re
from pathlib import Path

import click
from released.workspace import json_lines, main_command, plain, results_in, run

import cfbench

TEXT = "A warm, funny film with a weak ending."
HARDWARE = "--device cpu --dtype float32 --batch-size 8 --data-dir data --include-path mine"
CAUSAL = (
    "--model models/causal --adapter models/adapter --prompt-style chat --apply-chat-template --num-fewshot 1 "
    f"--calibrate --max-tokens 200 --trust-remote-code --model-args dtype=float32 --seed 1 {HARDWARE}"
)
TABLE = (
    "--config options.yaml --data bare.csv --no-header --encoding cp1252 --text-column 1 --label-column 2 "
    "--labels negative,positive --label-map 1=negative,5=positive --prompt 'Review: {text}\\nSentiment:' "
    "--cue 'negative=a bad film :' --cue 'positive=a good film :' --train-share 0.5 --model models/causal "
    "--unit word --method-seed 2"
)
BRIEF = "--method gradnorm2 --strategy erase"

# The runs that filled the recorded cache, by their folder under results/. Together they store every kind of entry.
STORED_RUNS = {
    "classifier": "evaluate --task demo --profile classifier.yaml --include-path mine --strategy all "
    "--method gradnorm2,erasure,random,longest,lime-lm:samples=4",
    "causal": "evaluate --task demo --profile causal.yaml --method gradnorm2,random --strategy prompted,att-zero "
    "--limit 2 --ood",
    "trained": f"evaluate --task demo --profile trained.yaml {BRIEF} --limit 2",
    "table": "evaluate --data reviews.csv --model models/classifier --profile classifier.yaml --method erasure "
    "--strategy prompted --limit 2",
    "suite": "evaluate --suite tiny.yaml",
}
STORED_DETECTION = "detect --task demo --profile classifier.yaml --method lime --limit 20 --repeats 2 --trees 10"

EVALUATIONS = {
    "causal model": f"evaluate --task demo --profile causal.yaml {CAUSAL} {BRIEF} --limit 2 --all-levels --no-fitness",
    "own table": f"evaluate {TABLE} --method erasure --strategy prompted --limit 2 --fitness",
    "workbook": "evaluate --data reviews.xlsx --sheet reviews --header --model models/classifier --unit sentence "
    f"--profile classifier.yaml {BRIEF} --limit 2",
    "pairs": "evaluate --data pairs.csv --model models/classifier --profile classifier.yaml --method erasure "
    "--strategy prompted --limit 2",
    "function": "evaluate --data reviews.csv --model rules.py:predict --labels negative,positive "
    "--profile classifier.yaml --method erasure --strategy erase --limit 3",
    "controls": "evaluate --task demo --profile classifier.yaml --method gradnorm2 --strategy prompted,erase "
    "--limit 1 --seeds 0,1 --control placebo,reversed --aopc --naopc --beams 2",
    "score file": "evaluate --task demo --profile classifier.yaml --attributions words=words.jsonl --strategy mask",
    "lm-eval": "evaluate --tasks demo --profile causal.yaml --model hf --model_args pretrained=models/causal,"
    "peft=models/adapter,dtype=float32,device=cpu,max_length=200,trust_remote_code=True --batch_size auto "
    "--include_path mine --apply_chat_template --num_fewshot 1 --trust_remote_code --log_samples "
    "--method longest:power=2 --strategy unk --limit 1 --output_path out",
}
PRINTING_ROWS = {
    "explain a task": f"explain --task demo --profile causal.yaml {CAUSAL} {BRIEF} --all-levels --json --text '{TEXT}'",
    "explain a table": f"explain {TABLE} --method erasure --strategy prompted --json --text '{TEXT}'",
    "export a task": f"export --task demo --profile causal.yaml {CAUSAL} --method gradnorm2 --limit 2",
    "export a table": f"export {TABLE} --strategy prompted --limit 2",
}
# These must succeed in this order, and write the files that they did. Their words and figures are not compared.
OTHER_COMMANDS = [
    "--version",
    "--help",
    "completion bash",
    "ls methods --markdown --include-path mine",
    "new method fresh --output out/methods",
    "new task fresh --output out/tasks",
    "validate out/methods/fresh.py out/tasks/fresh.yaml classifier.yaml words.jsonl --include-path mine",
    f"explain --task demo --profile classifier.yaml {BRIEF} --text '{TEXT}'",
    "export --task demo --profile classifier.yaml --output out/sample.jsonl",
    f"evaluate --task demo --profile classifier.yaml {BRIEF} --dry-run",
    f"evaluate --task demo --profile classifier.yaml {BRIEF} --budget 10m --limit 2 --output out/budget",
    "detect --task demo --profile classifier.yaml --method lime-lm --generator mlm --strategy erase --limit 20 "
    "--repeats 2 --trees 10 --output out/detection",
    "train editor --task demo --profile classifier.yaml --strategy cmlm --model models/masked --steps 1 "
    f"--learning-rate 0.001 --lora-rank 0 {HARDWARE}",
    "train editor --task demo --profile classifier.yaml --editor causal --steps 1 --dry-run",
    "train predictor --task demo --profile trained.yaml --model models/causal --classifier --steps 1 "
    f"--learning-rate 0.001 --lora-rank 0 --output out/predictor {HARDWARE}",
    "report results/suite --format md --all-pairs --difference 3",
    "report results/suite --format csv --table agreement",
    "report results/suite --format latex",
    "report results/suite --format html",
    "report results/suite --format json --output out/report",
    "submit results/suite --suite tiny.yaml --tuned-on nothing --board out/board --method random --replace --pin",
    "validate out/board --suite tiny.yaml --method random --rerun 1 --mark",
    "leaderboard out/board --output site --readme board.md",
    "cache",
    "cache show",
    "cache clear --task demo --method random",
    "cache clear --trained",
]
BOARD_CHECKS = [
    "validate leaderboard/results --suite tiny.yaml --against leaderboard/results",
    "review . --base . --suite tiny.yaml",
]


def evaluation(name):
    line = EVALUATIONS[name]
    run(line if "--output" in line else f"{line} --output out")
    return results_in("out")


def printed_rows(name):
    return json_lines(run(PRINTING_ROWS[name]))


def other_commands():
    for line in OTHER_COMMANDS:
        run(line)
    patterns = ("*.jsonl", "*/*.py", "*/*.json", "*/*.yaml", "board/**/*.gz", "budget/**/*.*", "detection/**/*.json")
    return {path.as_posix(): True for pattern in patterns for path in sorted(Path("out").glob(pattern))}


def options(command=None, name="cfbench"):
    """For each command, every spelling of its options and what that takes."""
    command = command or main_command()
    found = {name: {}}
    for position, one in enumerate(command.params):
        is_option = isinstance(one, click.Option)
        for spelling in (*one.opts, *one.secondary_opts) if is_option else [f"argument {position}"]:
            found[name][spelling] = {
                "takes a value": not (is_option and one.is_flag),
                "choices": dict.fromkeys(map(str, getattr(one.type, "choices", ())), True),
            } | ({"repeats": True} if one.multiple or one.nargs < 0 else {})
            found[name][spelling] |= {} if one.required else {"optional": True}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for own in command.list_commands(context):
            found |= options(command.get_command(context, own), f"{name} {own}")
    return found


def listings():
    """The names of the built-in tasks, methods, strategies, profiles and suites."""
    return {
        what: dict.fromkeys(re.findall(r"^\| `?([\w-]+)", run(f"ls {what} --markdown"), re.MULTILINE), True)
        for what in ("tasks", "methods", "strategies", "profiles", "suites")
    }


def downloads(site):
    """The site's JSON and CSV files."""

    def cell(text):
        try:
            return float(text)
        except ValueError:
            return text

    found = {path.relative_to(site).as_posix(): json.loads(path.read_bytes()) for path in Path(site).rglob("*.json")}
    for path in Path(site).rglob("*.csv"):
        rows = csv.DictReader(path.read_text("utf-8-sig").splitlines())
        found[path.relative_to(site).as_posix()] = [{key: cell(text) for key, text in row.items()} for row in rows]
    return plain(found)


def report():
    return json.loads(run("report results/classifier results/causal --format json"))


def signatures():
    """For each public callable, its parameters with the positions of those that can be given by position."""
    from cfbench.attribution.item import margin_gradients, score_all, shared_margin_gradients

    public = [cfbench.evaluate, cfbench.explain, cfbench.method, cfbench.Passes]
    public += [score_all, margin_gradients, shared_margin_gradients]
    public += [getattr(cfbench.Item, name) for name in ("scores", "baseline", "captum", "margin", "to_units")]
    public += [getattr(cfbench.Evaluation, name) for name in ("to_dataframe", "explanations", "save")]
    return {"__all__": {name: getattr(cfbench, name).__name__ for name in cfbench.__all__}} | {
        function.__qualname__: {
            one.name: {"position": position} if one.kind == one.POSITIONAL_OR_KEYWORD else {}
            for position, one in enumerate(inspect.signature(function).parameters.values())
        }
        for function in [*public, cfbench.Explanation.to_dataframe]
    }


def _table(frame):
    return frame.to_dict("list")


def _explained(explanation):
    names = ("method", "fields", "target", "foil", "margin", "scores", "error", "flipped_at")
    assert isinstance(explanation, cfbench.Explanation) and explanation._repr_html_()
    return {name: getattr(explanation, name) for name in names} | {
        "units": [(unit.field, unit.start, unit.end, unit.text) for unit in explanation.units],
        "tables": [_table(explanation.to_dataframe()), _table(explanation.to_dataframe("edits"))],
    }


def python_evaluation():
    found = cfbench.evaluate(
        "demo", profile="classifier.yaml", method=["erasure", "random"], strategy="erase", limit=4, output="out"
    )
    answer = found.answer
    assert isinstance(found, cfbench.Evaluation) and isinstance(answer, cfbench.Answer) and found._repr_html_()
    assert answer.headline in str(answer) and answer.reasons in str(answer) and isinstance(answer.cautions, list)
    try:
        found.explanations("absent")
    except cfbench.UserError as error:
        is_named = "absent" in str(error)
    tables = ("rankings", "examples", "breakdown", "against_random", "agreement")
    return {
        "answer": {name: getattr(answer, name) for name in ("method", "best", "tied", "examples_needed", "strategy")},
        "tables": {name: _table(found.to_dataframe(name)) for name in tables},
        "explanations": list(map(_explained, found.explanations("erasure"))),
        "saved": found.save("saved").as_posix(),
        "output": list(results_in("out")),
        "the error names the input": is_named,
    }


def python_inputs():
    """Each documented kind of `data` and `model`."""
    import datasets
    import pandas
    import peft
    import transformers

    def rule(texts):
        return [[0.1, 0.9] if "and" in text.split() else [0.8, 0.2] for text in texts]

    class Estimator:
        def predict_proba(self, texts):
            return rule(texts)

    frame = pandas.read_csv("reviews.csv")
    common = {"profile": "classifier.yaml", "method": "erasure", "strategy": "erase", "device": "cpu", "seed": 1}
    named = {"labels": ["negative", "positive"]}
    data = {
        "file": "reviews.csv",
        "frame": frame,
        "dataset": datasets.Dataset.from_pandas(frame),
        "columns": frame.to_dict("list"),
        "texts": list(frame["text"]),
        "dicts": frame.to_dict("records"),
        "labelled texts": list(zip(frame["text"], frame["label"], strict=True)),
    }
    found = {
        kind: _table(cfbench.evaluate(data=own, model=rule, limit=2, **named, **common).to_dataframe("examples"))
        for kind, own in data.items()
    }
    keywords = {
        "text_column": "text",
        "label_map": {"negative": "positive", "positive": "negative"},
        "cue": {"negative": "a bad film :", "positive": "a good film :"},
        "unit": "word",
        "budget": "10m",
    }
    mapped = cfbench.evaluate(data=frame, model="models/classifier", limit=2, **keywords, **common)
    found["keywords"] = _table(mapped.to_dataframe("examples"))

    model = transformers.AutoModelForSequenceClassification.from_pretrained("models/classifier")
    tokenizer = transformers.AutoTokenizer.from_pretrained("models/classifier")
    causal = transformers.AutoModelForCausalLM.from_pretrained("models/causal")
    models = {
        "module": {"model": model, "tokenizer": tokenizer},
        "pipeline": {"model": transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")},
        "adapter": {
            "model": peft.PeftModel.from_pretrained(causal, "models/adapter"),
            "tokenizer": transformers.AutoTokenizer.from_pretrained("models/causal"),
            "prompt": "Review: {text}\nSentiment:",
            **named,
        },
        "estimator": {"model": Estimator(), **named},
    }
    found |= {kind: _explained(cfbench.explain(TEXT, **own, **common)) for kind, own in models.items()}
    pair = cfbench.explain(("A warm film.", "It is weak."), data="pairs.csv", model="models/classifier", **common)
    return found | {"pair": _explained(pair)}


def python_item(profile):
    """All that a method gets, and all that it may declare."""
    import numpy as np
    import torch
    from captum.attr import IntegratedGradients, Saliency

    from cfbench.attribution.item import margin_gradients, score_all, shared_margin_gradients

    seen = {}

    @cfbench.method(
        "look",
        batched=True,
        version=2,
        citation="Nobody 2020",
        notice="For tests.",
        predictors=["causal", "classifier"],
        architectures=["distilbert", "gpt2"],
        uses="donors",
        perturbs=lambda items: [item.encoded.row for item in items],
        only_by_name="it is a test",
        passes=lambda units, power: cfbench.Passes(scores=units, alike=0.5, gradients=1, objectives=1, fills=0),
    )
    def look(items, power: float = 2.0):
        (item,) = items
        keep = np.arange(len(item.units)) % [[2], [3]] > 0
        ids = list(item.encoded.row.ids)
        with torch.no_grad():
            logits = item.predictor.model(input_ids=torch.tensor([ids])).logits
        assert isinstance(item, cfbench.Item) and item.donors is not None
        seen.update(
            id=item.id,
            fields=item.fields,
            units=[(unit.field, unit.start, unit.end, unit.text) for unit in item.units],
            labels=[item.predictor.labels[item.target], item.predictor.labels[item.foil]],
            rng=item.rng.integers(1000, size=3),
            scores={name: item.scores(keep, strategy=name) for name in ("erase", "unk", "mask", "att-zero", "pad")},
            margin=item.margin(item.scores(keep)),
            embeddings=item.embeddings[:, :2],
            gradient=item.gradient()[:, :2],
            baselines={name: item.baseline(name)[:4] for name in ("zero", "pad", "mask", "unk", "space")},
            saliency=item.captum(Saliency),
            integrated=item.captum(IntegratedGradients, "pad", n_steps=3),
            to_units=item.to_units(item.embeddings.sum(-1)),
            tokens=item.predictor.tokenizer.convert_ids_to_tokens(ids),
            logits=logits.flatten()[-2:],
            score_all=score_all(items, [keep], "erase"),
            margin_gradients=margin_gradients(items)[0][:, :2],
            shared_margin_gradients=shared_margin_gradients(items)[0][:, :2],
        )
        return [[len(unit.text) ** power for unit in item.units]]

    explanation = cfbench.explain(TEXT, task="demo", profile=profile, method=look, strategy="erase")
    assert explanation.error is None, explanation.error
    return seen | _explained(explanation)


def copied_methods():
    """The release's own method files as a user's, since the docs offer them as examples to copy."""
    names = []
    for path in sorted(Path("copied").glob("*.py")):
        names += re.findall(r'@method\(\s*"(copied-[\w-]+)"', source := path.read_text())
        for node in ast.walk(ast.parse(source)):  # also the imports inside functions and those for type checkers
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cfbench"):
                for alias in node.names:
                    getattr(importlib.import_module(node.module), alias.name)
    methods = ",".join(names)
    line = "explain --task demo --profile classifier.yaml --include-path copied --strategy erase --json"
    rows = json_lines(run(f"{line} --text 'warm funny film' --method {methods}"))
    assert [row["error"] for row in rows] == [None] * len(names)
    # A generator's draws can change with a processor's rounding, so those methods' scores are only counted.
    drawing = ("copied-lime-lm", "copied-ime-ilm", "copied-ime-elm")
    return {
        name: len(row["scores"]) if name in drawing else row["scores"] for name, row in zip(names, rows, strict=True)
    }


PROGRAMS = {
    **{f"evaluate: {name}": lambda name=name: evaluation(name) for name in EVALUATIONS},
    **{name: lambda name=name: printed_rows(name) for name in PRINTING_ROWS},
    "other commands": other_commands,
    "options": options,
    "listings": listings,
    "report": report,
    "signatures": signatures,
    "python: evaluation": python_evaluation,
    "python: inputs": python_inputs,
    "python: a classifier's item": lambda: python_item("classifier.yaml"),
    "python: a causal model's item": lambda: python_item("causal.yaml"),
    "copied methods": copied_methods,
}
