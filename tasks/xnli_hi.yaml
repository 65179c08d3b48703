include: _xnli.yaml
task: xnli_hi
dataset_name: hi
cues: {entailment: "हाँ,", neutral: "शायद,", contradiction: "नहीं,"}
