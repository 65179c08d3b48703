suite: seven
version: 1
description: A causal LM under all seven strategies, two of whose editors are trained on the spot.
order: 2
limit: 100
strategies: [prompted, cmlm, causal, erase, unk, mask, att-zero]
runs:
  - task: sst2
    profile: small
    methods: &methods [attnlrp, gim, erasure, gradinp, gradnorm1, gradnorm2, ig, kernelshap, random]
    ood: &ood [gradnorm2, random]
  - {task: imdb, profile: small, methods: *methods} # no `ood`, which is slow on long texts
  - {task: ag_news, profile: small, methods: *methods, ood: *ood}
