# Settings shared by the inference tasks. With no `task` key, this file is only included by others.
test_split: test
doc_to_choice: [entailment, neutral, contradiction]
doc_to_target: label
doc_to_text: "Is the relation of the premise to the hypothesis entailment, neutral or contradiction? Answer with one word.\nPremise: {{premise}}\nHypothesis: {{hypothesis}}\nAnswer:"
tuned_prompt: "Premise: {{premise}}\nHypothesis: {{hypothesis}}\nAmong entailment, neutral and contradiction, their relation is"
