include: _inference.yaml
task: snli
description: Pairs of image captions and statements, up to 32 words (SNLI; Bowman et al. 2015).
dataset_path: stanfordnlp/snli
training_split: train
max_words: 32 # the thesis's 41 tokens
cues: # a pair's cue stands between its texts
  entailment: "That is, simply,"
  neutral: "Perhaps, for some reason,"
  contradiction: "But no, nobody does,"
profiles:
  small: # its zero-shot model is at chance here
    predictor: {model: cross-encoder/nli-MiniLM2-L6-H768, parameters: 82.0e+6}
    editors:
      causal: {guidance: 25} # so briefly trained, it heeds the label only faintly
metadata: {version: 1}
