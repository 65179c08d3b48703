include: _xnli.yaml
task: xnli_de
dataset_name: de
cues: {entailment: "Ja,", neutral: "Vielleicht,", contradiction: "Nein,"}
