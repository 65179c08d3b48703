include: _movie_reviews.yaml
task: imdb
description: Short film reviews, up to 70 words (IMDB; Maas et al. 2011).
dataset_path: stanfordnlp/imdb
replace: {"<br /><br />": " ", "<br />": " "}
max_words: 70 # about 96 tokens, the limit in Kamahi and Yaghoobzadeh 2024
profiles:
  small:
    editors:
      causal: {window: 32} # a sentence or two, which a small model can follow and is cheap to train on
metadata: {version: 1}
