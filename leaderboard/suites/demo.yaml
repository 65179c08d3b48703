suite: demo
version: 1
description: The built-in reviews, which are model-written and model-labelled. Its texts and edits can be shown.
order: 8
limit: 100
strategies: [prompted, erase]
keeps_texts: true
models:
  distilbert/distilbert-base-uncased:
    revision: "12040accade4e8a0f71eabdb258fecc2e7e948be"
    files: "d7ac5a2dd78dcb46"
  distilbert/distilbert-base-uncased-finetuned-sst-2-english:
    revision: "714eb0fa89d2f80546fda750413ed43d93601a13"
    files: "aa8560ce6631e2dc"
runs:
  - {task: demo, profile: quick, methods: [attention, attnlrp, erasure, gradinp, gradnorm2, random]}
