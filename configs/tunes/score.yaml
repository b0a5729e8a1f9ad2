# Replies that the scorer rates higher, held near the starting model.
data:
  max_pairs: 2000
  valid_pairs: 64
tune:
  method: score
  max_examples: 320
  batch_size: 8
  learning_rate: 0.0003
  planned_share: 0.75
  balance: 0
reward:
  temperature: 0.7
  max_tokens: 48
  length_weight: 0.2
  fit_weight: 0.3
  likelihood_weight: 0.2
guards:
  length: 1.15
  diversity: 0.85
checkpoint_steps: 10
