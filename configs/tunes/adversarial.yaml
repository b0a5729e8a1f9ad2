# Retrieval-enhanced adversarial training.
data:
  max_pairs: 4000
  valid_pairs: 128
tune:
  method: adversarial
  max_examples: 800
  batch_size: 8
  learning_rate: 0.0002
  planned_share: 0.75
  balance: 0
reward:
  critic_examples: 1280
  kl_weight: 0.05
  likelihood_weight: 0.05
checkpoint_steps: 50
