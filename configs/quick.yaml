# A first real model: a fifth of EmpatheticDialogues, for a laptop.
data:
  train: empatheticdialogues:train
  max_pairs: 8000
  valid_pairs: 128
g1:
  max_examples: 6400
  batch_size: 16
joint:
  max_examples: 1024
  batch_size: 16
  rounds: 1
checkpoint_steps: 200
decoding:
  candidates: 6
  min_tokens: 10
  requested_min_tokens: 4
  guard_sentiment: true
  courtesies: true
