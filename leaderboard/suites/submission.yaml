suite: submission
version: 1
description: Trains nothing, so every machine gets the same numbers. Outside entries are ranked here.
order: 1
limit: 100
strategies: [prompted, erase, unk, mask, att-zero]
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
