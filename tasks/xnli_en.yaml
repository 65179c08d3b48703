include: _xnli.yaml
task: xnli_en
dataset_name: en
cues: {entailment: "Yes,", neutral: "Maybe,", contradiction: "No,"}
