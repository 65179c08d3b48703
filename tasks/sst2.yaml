include: _movie_reviews.yaml
task: sst2
description: Sentences from film reviews, up to 28 words (SST-2; Socher et al. 2013).
dataset_path: stanfordnlp/sst2
test_split: validation # the test split's labels are hidden
fields: {text: sentence}
max_words: 28 # the paper's 32 tokens
min_editor_words: 8 # the training split is mostly fragments, which would teach an editor to write fragments
metadata: {version: 1}
