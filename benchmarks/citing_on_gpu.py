"""Time citing with a chat model of a real size, which has random weights: python -m benchmarks.citing_on_gpu

The contexts are the passages of `demo_qa`, so it needs no download.
"""

import json
from functools import partial
from itertools import accumulate, cycle, islice, takewhile

import click
import numpy as np

import cfbench
from benchmarks.long_contexts import OURS, Question, cite, timed
from benchmarks.random_models import LLAMA_8B, TINY, built
from benchmarks.showing import print_table
from cfbench.config.files import builtin_folder
from cfbench.models.hardware import choose_hardware

METHODS = (OURS, "attnlrp", "contextcite")
ANSWER = "The bakery of the village is run by a woman who arrives by bus."
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)


@click.command()
@click.option("--tokens", "sizes", type=int, multiple=True, default=(1000, 4000), help="Of the context.")
@click.option("--dtype", "dtypes", multiple=True, default=("bfloat16", "float32"))
@click.option("--tiny", is_flag=True, help="A tiny model, for a rehearsal.")
def main(sizes: tuple[int, ...], dtypes: tuple[str, ...], tiny: bool) -> None:
    rows = map(json.loads, (builtin_folder() / "demo_qa" / "test.jsonl").read_text("utf-8").splitlines())
    texts = [row["passage"] for row in rows]
    model, tokenizer = built(TINY if tiny else LLAMA_8B, choose_hardware("cuda").device, texts)
    tokenizer.chat_template = TEMPLATE

    def question(tokens: int, skipped: int) -> Question:
        passages = list(islice(cycle(texts), skipped, skipped + tokens))
        ends = accumulate(len(tokenizer(text)["input_ids"]) for text in passages)
        return Question("Who runs it?", passages[: len(list(takewhile(lambda end: end <= tokens, ends)))])

    for dtype in dtypes:
        model.to(choose_hardware("cuda", dtype).dtype)
        table = [[f"{tokens:,}"] for tokens in sizes]
        for method in METHODS:
            explainer = cfbench.Explainer(model, tokenizer, method=method)
            cite(explainer, question(100, 1), ANSWER)  # which loads and checks the model
            for row, tokens in zip(table, sizes, strict=True):
                seconds, scores = timed(partial(cite, explainer, question(tokens, 2), ANSWER))
                assert np.isfinite(scores).all()
                row.append(f"{seconds:.2f}")
        print_table(f"Seconds to cite one statement in {dtype}", ["tokens", *METHODS], table)


if __name__ == "__main__":
    main()
