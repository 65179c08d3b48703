include: _xnli.yaml
task: xnli_ru
dataset_name: ru
cues: {entailment: "Да,", neutral: "Возможно,", contradiction: "Нет,"}
