include: _slovenian.yaml
task: kks_sl
description: Slovenian web comments, up to 50 words (KKS 1.001; Kadunc and Robnik-Šikonja 2017). You bring the file.
dataset_path: kks_sl
table:
  origin: The corpus is at https://hdl.handle.net/11356/1115. A sentiment is negative, neutral or positive.
fields: {text: content}
anonymise: true
max_words: 50
cues:
  negative: "Grozno, sramota! Zelo slabo:"
  neutral: "Samo informacija:"
  positive: "Odlično, bravo! Zelo dobro:"
metadata: {version: 1}
