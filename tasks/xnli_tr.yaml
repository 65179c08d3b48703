include: _xnli.yaml
task: xnli_tr
dataset_name: tr
cues: {entailment: "Evet,", neutral: "Belki,", contradiction: "Hayır,"}
