# The parts of the paper alone. docs/method.md lists what still departs from it.
data:
  train: empatheticdialogues:train
  min_empathy: null
retriever:
  level_weight: 0
  feeling_weight: 0
  clash_weight: 0
g1:
  max_examples: 24000
  hindsight: 0
  planned_share: 0
joint:
  max_examples: 4096
  planned_share: 0
  hindsight: 0
  topic_weight: 0
  teacher: tokens
  swap_probability: 0.5
  retriever_temperature: 0.8
  retriever_learning_rate: 2.0e-5
decoding:
  min_tokens: 1
  no_repeat_tokens: 0
checkpoint_steps: 125
