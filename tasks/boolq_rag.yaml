include: _rag.yaml
task: boolq_rag
description: The first sentence of a chat model's answer to a yes-or-no question, from three similar paragraphs (BoolQ; Clark et al. 2019).
dataset_path: google/boolq
distractors: {column: passage, count: 2, max_words: 80}
log: {question: "{{question | capitalize}}?", passages: passage}
generation_kwargs: {until: [". ", "\n"], max_gen_toks: 32} # later sentences mostly copy the context
metadata: {version: 1}
