include: _xnli.yaml
task: xnli_el
dataset_name: el
cues: {entailment: "Ναι,", neutral: "Ίσως,", contradiction: "Όχι,"}
