include: _xnli.yaml
task: xnli_bg
dataset_name: bg
cues: {entailment: "Да,", neutral: "Може би,", contradiction: "Не,"}
