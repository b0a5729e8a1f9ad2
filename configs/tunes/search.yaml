# Replies grounded in search.
data:
  knowledge: topical-chat
  max_pairs: 6000
  valid_pairs: 96
tune:
  method: search
  max_examples: 9600
  batch_size: 24
  learning_rate: 0.0004
  balance: 0
checkpoint_steps: 200
