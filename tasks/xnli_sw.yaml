include: _xnli.yaml
task: xnli_sw
dataset_name: sw
cues: {entailment: "Ndiyo,", neutral: "Labda,", contradiction: "Hapana,"}
