include: _movie_reviews.yaml
task: imdb
description: Short film reviews, up to 70 words (IMDB; Maas et al. 2011).
dataset_path: stanfordnlp/imdb
replace: {"<br /><br />": " ", "<br />": " "}
max_words: 70 # the paper's 96 tokens
profiles:
  small:
    editors:
      causal: {window: 32} # a sentence or two: a small model keeps its place, and a training step stays cheap
metadata: {version: 1}
