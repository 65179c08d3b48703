include: _slovenian.yaml
task: sentinews
description: Paragraphs of Slovenian news, up to 90 words (SentiNews 1.0; Bučar, Žnidaršič and Povh 2018).
dataset_path: sentinews
table:
  url: https://www.clarin.si/repository/xmlui/bitstream/handle/11356/1110/SentiNews_paragraph-level.txt
  split_by: nid # an article's paragraphs stay together
  test_share: 0.1
fields: {text: content}
max_words: 90 # the thesis's 138 tokens
cues:
  negative: "Slaba novica, kriza in izguba:"
  neutral: "Sporočilo za javnost:"
  positive: "Dobra novica, uspeh in rast:"
metadata: {version: 1}
