# Replies that bring the user to answer in some way. Add intention=joy, for one.
data:
  max_pairs: 8000
  valid_pairs: 64
tune:
  method: intention
  max_examples: 320
  batch_size: 8
  learning_rate: 0.0003
  planned_share: 0.75
  balance: 0
reward:
  fit_weight: 0.3
  likelihood_weight: 0.2
checkpoint_steps: 20
