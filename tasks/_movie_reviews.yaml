# Settings shared by the sentiment tasks. With no `task` key, this file is only included by others.
training_split: train
test_split: test
doc_to_choice: [negative, positive]
doc_to_target: label
doc_to_text: "Is the movie review below positive or negative? Answer with one word.\n```\n{{text}}\n```\nAnswer:"
tuned_prompt: "{{text}}\nBetween negative and positive, the sentiment of this movie review is"
chat:
  user: "Is this movie review positive or negative?\n\n{{text}}"
  answer: The review is
cues:
  negative: "an awful , boring film . i hated it :"
  positive: "a wonderful , moving film . i loved it :"
profiles:
  quick:
    predictor: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, parameters: 67.0e+6}
