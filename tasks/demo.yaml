include: _movie_reviews.yaml
task: demo
description: 100 short film reviews, built in. Model-written and model-labelled.
dataset_path: ./demo
metadata: {version: 1}
