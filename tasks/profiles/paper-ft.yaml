include: paper.yaml
profile: paper-ft
description: Gemma-2b, fine-tuned with LoRA, with the paper's three editors. For one large GPU.
predictor:
  model: google/gemma-2b
  parameters: 2.5e+9
  prompt: tuned
  training: {epochs: 2, learning_rate: 5.0e-5, schedule: constant, lora: {rank: 512, alpha: 1024}}
