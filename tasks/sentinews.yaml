include: _slovenian.yaml
task: sentinews
description: Paragraphs of Slovenian news, up to 90 words (SentiNews 1.0; Bučar, Žnidaršič and Povh 2018).
dataset_path: sentinews
table:
  url: https://www.clarin.si/repository/xmlui/bitstream/handle/11356/1110/SentiNews_paragraph-level.txt
  split_by: nid # all paragraphs of an article go to the same split
  test_share: 0.1
fields: {text: content}
max_words: 90 # about 138 tokens, the limit in Klemen 2021
cues:
  negative: "Slaba novica, kriza in izguba:"
  neutral: "Sporočilo za javnost:"
  positive: "Dobra novica, uspeh in rast:"
metadata: {version: 1}
