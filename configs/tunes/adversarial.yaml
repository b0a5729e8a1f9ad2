# Retrieval-enhanced adversarial training.
data:
  max_pairs: 2000
  valid_pairs: 64
tune:
  method: adversarial
  max_examples: 320
  batch_size: 8
  learning_rate: 0.0002
  planned_share: 0.75
  balance: 0
reward:
  temperature: 0.5
  critic_examples: 640
  max_tokens: 48
  length_weight: 0.3
  kl_weight: 0.15
  likelihood_weight: 0.2
checkpoint_steps: 20
