suite: examples
version: 1
description: The score of the main suite on the built-in reviews and questions, which are model-written and model-labelled. Its texts and edits can be shown.
order: 4
limit: 50
unit: word
metric: drop
strategies: [neutral, erase]
keeps_texts: true
compact: true
models:
  FacebookAI/roberta-base:
    revision: "e2da8e2f811d1448a5b465c236feacd80ffbac7b"
    files: "ab7b531d5b12cc59"
  distilbert/distilbert-base-uncased-finetuned-sst-2-english:
    revision: "714eb0fa89d2f80546fda750413ed43d93601a13"
    files: "aa8560ce6631e2dc"
  google/flan-t5-small:
    revision: "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab"
    files: "d6f6993d7d7a8eb8"
runs:
  - {task: demo, profile: quick, methods: [attnlrp, decompx, erasure, gim, gradnorm2, stepwise-lrp, lexicon, random]}
  - {task: demo_qa, profile: quick, limit: 30, top_k: [1, 3, 5], methods: [attnlrp, contextcite, gim, overlap, random]}
