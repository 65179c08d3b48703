include: _xnli.yaml
task: xnli_th
dataset_name: th
cues: {entailment: "ใช่", neutral: "อาจจะ", contradiction: "ไม่ใช่"}
