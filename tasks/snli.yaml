include: _inference.yaml
task: snli
description: Pairs of image captions and statements, up to 32 words (SNLI; Bowman et al. 2015).
dataset_path: stanfordnlp/snli
training_split: train
max_words: 32 # about 41 tokens, the limit in Klemen 2021
cues: # for a pair, the cue is placed between the two texts
  entailment: "That is, simply,"
  neutral: "Perhaps, for some reason,"
  contradiction: "But no, nobody does,"
profiles:
  small: # this profile's zero-shot model is no better than chance on SNLI
    predictor: {model: cross-encoder/nli-MiniLM2-L6-H768, parameters: 82.0e+6}
    editors:
      causal: {guidance: 25} # after such short training, the editor follows the label only weakly
metadata: {version: 1}
