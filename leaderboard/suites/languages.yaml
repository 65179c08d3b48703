suite: languages
version: 1
description: German, Chinese and Slovenian, with small predictors that are trained on the spot.
order: 7
limit: 100
strategies: [prompted, erase, unk, mask, att-zero]
models:
  FacebookAI/xlm-roberta-base:
    revision: "e73636d4f797dec63c3081bb6ed5c7b0bb3f2089"
    files: "a5ded9e6c1df3e1e"
  sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2:
    revision: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
    files: "acc337054fcbbe0b"
runs:
  - {task: xnli_de, profile: quick, methods: &methods [attnlrp, erasure, gradinp, gradnorm2, random]}
  - {task: xnli_zh, profile: quick, methods: *methods}
  - {task: kks_sl, profile: quick, methods: *methods}
