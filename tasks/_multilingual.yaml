# Multilingual models for the tasks that are not in English. This file is only included by others.
profiles:
  small:
    predictor:
      model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
      parameters: 118.0e+6
      training: {steps: 400, batch_size: 16, learning_rate: 1.0e-4, freeze_embeddings: true}
    editors:
      causal:
        kind: causal
        model: Qwen/Qwen3-0.6B-Base
        parameters: 600.0e+6
        guidance: 2
        training: {steps: 150, batch_size: 8, learning_rate: 5.0e-4, lora: {rank: 16}}
      cmlm:
        <<: &xlm-r {model: FacebookAI/xlm-roberta-base, parameters: 278.0e+6}
        kind: cmlm
        guidance: 25 # after such short training, the editor follows the label only weakly
        training: {steps: 150, batch_size: 8, learning_rate: 5.0e-5, freeze_embeddings: true}
      prompted: {<<: *xlm-r, kind: prompted, guidance: 3}
    generators:
      mlm: *xlm-r
      tuned-mlm:
        <<: *xlm-r
        training: &tuning
          {steps: 150, batch_size: 8, learning_rate: 5.0e-5, freeze_embeddings: true, early_stopping: {every: 25, texts: 100}}
      cmlm: {<<: *xlm-r, kind: cmlm, training: *tuning}
  small-ft:
    predictor:
      model: Qwen/Qwen3-0.6B-Base
      parameters: 600.0e+6
      prompt: tuned
      training: {steps: 200, batch_size: 8, learning_rate: 5.0e-4, lora: {rank: 16}}
  paper:
    generators: {mlm: *xlm-r}
