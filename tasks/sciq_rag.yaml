include: _rag.yaml
task: sciq_rag
description: A chat model's answers to science questions, from four similar texts (SciQ; Welbl, Liu and Gardner 2017).
dataset_path: allenai/sciq
distractors: {column: support, count: 3, max_words: 70}
log: {question: question, passages: support}
metadata: {version: 1}
