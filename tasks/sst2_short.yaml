include: sst2.yaml
task: sst2_short
description: SST-2's sentences of up to 12 words, on which the costliest methods are within a laptop's reach.
max_words: 12
metadata: {version: 1}
