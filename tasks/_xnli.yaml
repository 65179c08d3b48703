# Settings shared by the XNLI tasks. With no `task` key, this file is only included by others.
include: [_inference.yaml, _multilingual.yaml]
description: Sentence pairs, the same in 15 languages (XNLI; Conneau et al. 2018).
dataset_path: facebook/xnli
training_split: validation # for editors, generators and donors. The predictor is trained on English only
sample_by: row
profiles:
  small:
    predictor: {trained_on: {task: snli}, training: {steps: 500, batch_size: 24}}
  small-ft:
    predictor: {trained_on: {task: snli}}
  paper-ft:
    predictor: {trained_on: {task: xnli_en, split: train}}
  thesis:
    encoder: {model: FacebookAI/xlm-roberta-base, parameters: 278.0e+6}
    predictor: {trained_on: {task: xnli_en, split: train}}
metadata: {version: 1}
