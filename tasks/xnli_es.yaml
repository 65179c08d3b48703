include: _xnli.yaml
task: xnli_es
dataset_name: es
cues: {entailment: "Sí,", neutral: "Quizás,", contradiction: "No,"}
