suite: submission
version: 1
description: The protocol of Kamahi and Yaghoobzadeh 2024, with an editor that needs no training.
order: 5
limit: 100
most_passes: 300
strategies: [prompted, erase, unk, mask, att-zero]
models:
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
runs:
  - task: sst2
    profile: quick
    methods: [all]
  - task: sst2
    profile: small
    methods: [attention, attnlrp, deeplift, erasure, gim, grad-rollout, gradientshap, gradinp, gradnorm1, gradnorm2, ig,
      kernelshap, lime, position, random, rollout, smoothgrad]
  - task: snli
    profile: quick
    methods: [attention, attnlrp, decompx, erasure, gim, gradinp, gradnorm2, random]
