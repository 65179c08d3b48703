suite: lm
version: 1
description: A language model's answers and choices. It trains nothing.
order: 3
limit: 200
slow_limit: 50
most_passes: 60
unit: word
metric: drop
strategies: [neutral, erase]
compact: true
models:
  FacebookAI/roberta-base:
    revision: "e2da8e2f811d1448a5b465c236feacd80ffbac7b"
    files: "ab7b531d5b12cc59"
  distilbert/distilgpt2:
    revision: "2290a62682d06624634c1f46a6ad5be0f47f38aa"
    files: "04b0569519b1c923"
  google/flan-t5-base:
    revision: "7bcac572ce56db69c1ea7c8af255c5d7c9672fc2"
    files: "125e2499955e36a4"
  google/flan-t5-small:
    revision: "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab"
    files: "d6f6993d7d7a8eb8"
  HuggingFaceTB/SmolLM2-135M-Instruct:
    revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    files: "011068147f5e51c0"
runs:
  - task: squad
    profile: quick
    top_k: [1, 3, 5]
    methods: &methods [attention, attnlrp, deeplift, gim, grad-rollout, gradinp, gradnorm1, gradnorm2, position, rollout,
      random, overlap, transfer]
    slow_methods: &slow [contextcite, erasure, gradientshap, ig, jsd, kernelshap, lime, smoothgrad, stepwise-lrp, tracllm]
  - {task: sciq, profile: quick, top_k: [1, 3, 5], methods: *methods, slow_methods: *slow}
  - task: hotpot_qa_short
    profile: quick
    limit: 85 # all of its pinned rows
    unit: sentence
    top_k: [1, 3, 5]
    methods: *methods
    slow_methods: [contextcite, erasure, jsd]
  - task: blimp_distractor_agreement_relational_noun
    profile: quick
    limit: 500
    most_passes: 600 # it has no small sample, and its texts are short
    top_k: [1]
    methods: [attention, attnlrp, contextcite, deeplift, erasure, gim, grad-rollout, gradientshap, gradinp, gradnorm1,
      gradnorm2, ig, jsd, kernelshap, lime, position, rollout, shapley, smoothgrad, stepwise-lrp, tracllm, random, overlap, transfer]
