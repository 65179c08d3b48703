profile: thesis
description: The thesis's fine-tuned encoder and its three generators, with early stopping. For one GPU.
limit: 200
encoder: {model: google-bert/bert-base-uncased, parameters: 110.0e+6}
predictor:
  training: &recipe {epochs: 10, batch_size: 32, learning_rate: 2.0e-5, schedule: constant, early_stopping: {}}
editors:
  cmlm: {kind: cmlm, guidance: 2, training: *recipe}
  prompted: {kind: prompted, guidance: 3}
generators:
  mlm: {kind: mlm}
  tuned-mlm: {kind: mlm, training: *recipe}
  cmlm: {kind: cmlm, training: *recipe}
strategies: [cmlm, prompted, erase, unk, mask, att-zero]
