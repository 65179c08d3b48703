# Settings shared by the Slovenian tasks. With no `task` key, this file is only included by others.
include: _multilingual.yaml
training_split: train
test_split: test
doc_to_choice: [negative, neutral, positive]
doc_to_target: sentiment
doc_to_text: "Is the Slovenian text below negative, neutral or positive? Answer with one word.\n```\n{{text}}\n```\nAnswer:"
tuned_prompt: "{{text}}\nAmong negative, neutral and positive, the sentiment of this text is"
profiles:
  thesis:
    encoder: {model: EMBEDDIA/crosloengual-bert, parameters: 124.0e+6}
