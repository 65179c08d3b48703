include: small.yaml
profile: small-ft
description: The small model, fine-tuned with LoRA, under all seven strategies. For a laptop.
predictor:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  parameters: 135.0e+6
  prompt: tuned
  training: {steps: 200, batch_size: 8, learning_rate: 5.0e-4, lora: {rank: 16}}
