include: _xnli.yaml
task: xnli_ar
dataset_name: ar
cues: {entailment: "نعم،", neutral: "ربما،", contradiction: "لا،"}
