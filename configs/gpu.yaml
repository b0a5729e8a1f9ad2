# For GPUs: add workers=N to use N of them. G2 is a larger model than G1. Never run on a GPU so far.
device: gpu
data:
  train: empatheticdialogues:train
  valid_pairs: 1024
g1:
  epochs: 2
  batch_size: 64
  train_embeddings: true
joint:
  model: google/flan-t5-base
  epochs: 3
  batch_size: 64
  rounds: 6
  train_embeddings: true
checkpoint_steps: 500
decoding:
  candidates: 6
  min_tokens: 10
  requested_min_tokens: 4
  guard_sentiment: true
  courtesies: true
