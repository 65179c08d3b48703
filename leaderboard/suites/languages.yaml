suite: languages
version: 1
description: German, Chinese and Slovenian, with small predictors that are trained on the spot.
order: 3
limit: 100
strategies: [prompted, erase, unk, mask, att-zero]
runs:
  - {task: xnli_de, profile: quick, methods: &methods [attnlrp, erasure, gradinp, gradnorm2, random]}
  - {task: xnli_zh, profile: quick, methods: *methods}
  - {task: kks_sl, profile: quick, methods: *methods}
