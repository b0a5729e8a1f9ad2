# The parts of the paper alone, at the size of `cpu`. docs/method.md lists what still departs from it.
data:
  train: empatheticdialogues:train
retriever:
  level_weight: 0
  feeling_weight: 0
  clash_weight: 0
g1:
  max_examples: 24000
  planned_share: 0
joint:
  max_examples: 4096
  planned_share: 0
  topic_weight: 0
decoding:
  min_tokens: 1
  no_repeat_tokens: 0
checkpoint_steps: 125
