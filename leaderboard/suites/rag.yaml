suite: rag
version: 1
description: A chat model's answers from several passages, explained by statement and sentence. It trains nothing.
  It does not yet rank tracllm, kernelshap or lime.
explains: A language model's answers
order: 2
limit: 100
slow_limit: 25
min_runs: 2
most_passes: 60
unit: sentence
metric: drop
strategies: [neutral]
oracle: true
compact: true
models:
  HuggingFaceTB/SmolLM2-135M-Instruct:
    revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    files: "011068147f5e51c0"
  HuggingFaceTB/SmolLM2-360M-Instruct:
    revision: "a10cc1512eabd3dde888204e902eca88bddb4951"
    files: "85f63d7db2407280"
runs:
  - task: boolq_rag
    profile: quick
    top_k: &levels [1, 2, 3]
    methods: &methods [attention, attnlrp, attntrace, attribot, cached-ablation, contextcite, "contextcite:samples=16", erasure,
      flashtrace, gim, gradinp, gradnorm2, jsd, leave-in-out, position, stepwise-lrp, tracllm, random, overlap, transfer]
    slow_methods: [kernelshap, lime, "tracllm:permutations=20"]
  - {task: sciq_rag, profile: quick, top_k: *levels, methods: *methods, slow_methods: &slow [kernelshap, lime]}
  - {task: hotpot_qa_rag, profile: small, limit: 60, top_k: *levels, methods: *methods, slow_methods: *slow}
