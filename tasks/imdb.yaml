include: _movie_reviews.yaml
task: imdb
description: Short film reviews, up to 70 words (IMDB; Maas et al. 2011).
dataset_path: stanfordnlp/imdb
replace: {"<br /><br />": " ", "<br />": " "}
max_words: 70 # the paper's 96 tokens
metadata: {version: 1}
