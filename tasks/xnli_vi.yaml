include: _xnli.yaml
task: xnli_vi
dataset_name: vi
cues: {entailment: "Đúng,", neutral: "Có lẽ,", contradiction: "Không,"}
