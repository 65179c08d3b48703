include: _xnli.yaml
task: xnli_ur
dataset_name: ur
cues: {entailment: "ہاں،", neutral: "شاید،", contradiction: "نہیں،"}
