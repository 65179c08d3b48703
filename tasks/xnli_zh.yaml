include: _xnli.yaml
task: xnli_zh
dataset_name: zh
cues: {entailment: "是的，", neutral: "也许，", contradiction: "不，"}
