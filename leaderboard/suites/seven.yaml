suite: seven
version: 1
description: A causal LM under all seven strategies, two of whose editors are trained on the spot.
order: 6
limit: 100
strategies: [prompted, cmlm, causal, erase, unk, mask, att-zero]
models:
  HuggingFaceTB/SmolLM2-135M-Instruct:
    revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    files: "011068147f5e51c0"
  distilbert/distilbert-base-uncased:
    revision: "12040accade4e8a0f71eabdb258fecc2e7e948be"
    files: "d7ac5a2dd78dcb46"
  distilbert/distilgpt2:
    revision: "2290a62682d06624634c1f46a6ad5be0f47f38aa"
    files: "04b0569519b1c923"
runs:
  - task: sst2
    profile: small
    methods: &methods [attnlrp, gim, erasure, gradinp, gradnorm1, gradnorm2, ig, kernelshap, random]
    ood: &ood [gradnorm2, random]
  - {task: imdb, profile: small, methods: *methods} # no `ood`, which is slow on long texts
  - {task: ag_news, profile: small, methods: *methods, ood: *ood}
