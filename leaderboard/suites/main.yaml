suite: main
version: 1
description: Sentiment and inference on three models and their twins. It trains nothing.
explains: A classifier
order: 1
limit: 500
slow_limit: 100
min_runs: 2
most_passes: 60
unit: word
metric: drop
strategies: [neutral, erase]
compact: true
models:
  FacebookAI/roberta-base:
    revision: "e2da8e2f811d1448a5b465c236feacd80ffbac7b"
    files: "ab7b531d5b12cc59"
  FacebookAI/roberta-large-mnli:
    revision: "2a8f12d27941090092df78e4ba6f0928eb5eac98"
    files: "ec2d124dc298b5d3"
  HuggingFaceTB/SmolLM2-135M-Instruct:
    revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    files: "011068147f5e51c0"
  cross-encoder/nli-MiniLM2-L6-H768:
    revision: "b95119ce93d3e065de6214e38cd4a97b0f2f2c6d"
    files: "5d2479940cd1e568"
  distilbert/distilbert-base-uncased:
    revision: "12040accade4e8a0f71eabdb258fecc2e7e948be"
    files: "d7ac5a2dd78dcb46"
  distilbert/distilbert-base-uncased-finetuned-sst-2-english:
    revision: "714eb0fa89d2f80546fda750413ed43d93601a13"
    files: "aa8560ce6631e2dc"
runs: # a method is skipped where it can't explain the predictor
  - task: sst2
    profile: quick
    methods: &methods [attention, attnlrp, contextcite, decompx, deeplift, erasure, gim, grad-rollout, gradientshap, gradinp,
      gradnorm1, gradnorm2, ig, position, rollout, smoothgrad, stepwise-lrp, random, lexicon, transfer]
    slow_methods: [jsd, kernelshap, lime, sig, tracllm, ime, ime-elm, ime-ilm, lime-lm,
      # at larger budgets, up to their authors' defaults
      "contextcite:samples=256", "ig:steps=50", "kernelshap:extra=2048", "lime:samples=500,removal=erase,width=0.25",
      "lime:samples=5000,removal=erase,width=0.25", "sig:steps=50", "tracllm:permutations=20"]
  - {task: sst2, profile: small, methods: *methods, slow_methods: &sampling [jsd, kernelshap, lime, tracllm]}
  - {task: snli, profile: quick, methods: *methods, slow_methods: &slow [jsd, kernelshap, lime, sig, tracllm]}
  - {task: imdb, profile: quick, methods: *methods, slow_methods: *sampling}
  - task: sst2+twin
    profile: quick
    methods: &on_twins [attention, attnlrp, contextcite, decompx, deeplift, erasure, gim, grad-rollout, gradientshap, gradinp,
      gradnorm1, gradnorm2, ig, position, rollout, smoothgrad, stepwise-lrp, random, lexicon, transfer, parent]
    slow_methods: *slow
  - {task: sst2+twin, profile: small, methods: *on_twins, slow_methods: *sampling}
  - {task: snli+twin, profile: quick, methods: *on_twins, slow_methods: *slow}
