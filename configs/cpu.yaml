# The reference run: the good pairs of EmpatheticDialogues in the index, and a larger generator.
data:
  train: empatheticdialogues:train
  valid_pairs: 192
g1:
  model: google/flan-t5-base
  max_examples: 10800
  batch_size: 24
  learning_rate: 0.0005
  frozen_layers: 9
  planned_share: 0.45
  balance: 0.7
joint:
  max_examples: 768
  batch_size: 24
  learning_rate: 0.0001
  frozen_layers: 9
  planned_share: 0.45
  balance: 0.7
  rounds: 1
checkpoint_steps: 150
decoding:
  candidates: 6
  min_tokens: 10
  requested_min_tokens: 4
  guard_sentiment: true
  courtesies: true
rerank:
  context: 2
  consensus: 3
  tone: 4
  repetition: 1
  levels: 2
  emotion: 2
