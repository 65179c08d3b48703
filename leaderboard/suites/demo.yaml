suite: demo
version: 1
description: The built-in reviews, which are model-written and model-labelled. Its texts and edits can be shown.
order: 4
limit: 100
strategies: [prompted, erase]
keeps_texts: true
runs:
  - {task: demo, profile: quick, methods: [attention, attnlrp, erasure, gradinp, gradnorm2, random]}
