# Replies with a requested emotion.
data:
  max_pairs: 12000
  valid_pairs: 96
tune:
  method: affect
  max_examples: 5760
  batch_size: 24
  learning_rate: 0.0004
  planned_share: 0.25
affect:
  regulariser: 0.5
decoding:
  affect_sampling: 2
checkpoint_steps: 120
