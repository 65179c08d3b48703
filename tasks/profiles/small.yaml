profile: small
description: A small instruction-tuned model, zero-shot, under all seven strategies. For a laptop.
limit: 100
predictor:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  parameters: 135.0e+6
  prompt: chat
  calibration_texts: 64
planted_predictor:
  model: sentence-transformers/all-MiniLM-L6-v2
  parameters: 23.0e+6
  training: {steps: 300, batch_size: 32, learning_rate: 2.0e-4, freeze_embeddings: true}
editors:
  causal:
    kind: causal
    model: distilbert/distilgpt2
    parameters: 82.0e+6
    guidance: 2
    training: {steps: 300, batch_size: 8, learning_rate: 2.0e-4}
  cmlm:
    kind: cmlm
    model: distilbert/distilbert-base-uncased
    parameters: 67.0e+6
    guidance: 2
    training: {steps: 250, batch_size: 12, learning_rate: 1.0e-4}
  prompted:
    kind: prompted
    model: distilbert/distilbert-base-uncased
    parameters: 67.0e+6
    guidance: 3
generators:
  mlm: {model: distilbert/distilbert-base-uncased, parameters: 67.0e+6}
  tuned-mlm:
    model: distilbert/distilbert-base-uncased
    parameters: 67.0e+6
    training: &tuning {steps: 150, batch_size: 16, learning_rate: 5.0e-5, early_stopping: {every: 25, texts: 100}}
  cmlm: {kind: cmlm, model: distilbert/distilbert-base-uncased, parameters: 67.0e+6, training: *tuning}
strategies: [causal, cmlm, prompted, erase, unk, mask, att-zero]
