include: _xnli.yaml
task: xnli_fr
dataset_name: fr
cues: {entailment: "Oui,", neutral: "Peut-être,", contradiction: "Non,"}
