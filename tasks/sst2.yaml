include: _movie_reviews.yaml
task: sst2
description: Sentences from film reviews, up to 28 words (SST-2; Socher et al. 2013).
dataset_path: stanfordnlp/sst2
test_split: validation # the test split's labels are hidden
fields: {text: sentence}
max_words: 28 # about 32 tokens, the limit in Kamahi and Yaghoobzadeh 2024
min_editor_words: 8 # the training split is mostly fragments, which would teach an editor to write fragments
metadata: {version: 1}
