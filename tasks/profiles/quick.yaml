include: small.yaml
profile: quick
description: The task's ready classifier, or else small's predictor. Trains no editor. For a first look.
limit: 200
strategies: [prompted, erase, unk, mask, att-zero]
