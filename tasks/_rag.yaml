# Settings shared by the tasks in which a chat model answers from several passages. With no `task` key, this file is only included.
test_split: validation
sample_by: context
generation_kwargs: {max_gen_toks: 32}
profiles:
  quick:
    predictor: {model: HuggingFaceTB/SmolLM2-135M-Instruct, parameters: 135.0e+6, prompt: chat}
  small:
    predictor: {model: HuggingFaceTB/SmolLM2-360M-Instruct, parameters: 362.0e+6, prompt: chat}
