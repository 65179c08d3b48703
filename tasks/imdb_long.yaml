include: imdb.yaml
task: imdb_long
description: Whole film reviews, up to 800 words (IMDB; Maas et al. 2011).
max_words: 800 # about 1,000 tokens
metadata: {version: 1}
