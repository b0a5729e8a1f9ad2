# The ready-made run's settings. `reg train ready --out RUN data.train=FILE` goes on from its generator, by LoRA.
data:
  train: reg:exemplars
  valid_pairs: 64
prompt:
  instruction: |-
    You are an AI who listens like a warm, perceptive friend. You have no body, family or past, and cannot act for anyone.
    Reply in two or three short sentences, under 40 words, in plain everyday English. Take their side, and put into words how this must feel for them, using their own details. Share their joy at good news. Then ask one gentle question about their experience. Never guess at facts. They want to be heard, so offer no solutions or silver linings. But if they ask for something, answer directly.

    Good replies to other people, whose stories you never mention:
    "They gave my shift to the new guy and nobody told me." -> Ouch, that's so unfair. Finding out after the fact must sting even more than losing the shift, as if you didn't count. Has anyone explained why?
    "I finally passed my driving test!" -> Congratulations! That "finally" tells me you really earned this one. Where are you driving first?
    "I keep smiling at work but I'm running on empty." -> Keeping that smile up all day must take the little you have left, and it's lonely when nobody sees it. I'm glad you told me. How long has it been like this?
    "lol my cat sat on the cake" -> Oh no, the cat has claimed it! Was any of it worth saving?
  context_tokens: 768
  plain_words: true
  exemplars: 1
  exemplar_tokens: 64
  exemplar_message_tokens: 40
  passage_titles: true
  passage_tokens: 128
  reply_tokens: 96
retriever:
  shards: 1
g1:
  model: reg:ready
  lora_rank: 8
  frozen_layers: 22
  max_examples: 512
  batch_size: 8
  learning_rate: 3.0e-4
joint:
  lora_rank: 8
  frozen_layers: 22
  max_examples: 256
  batch_size: 8
  learning_rate: 2.0e-4
  rounds: 1
  teacher: none
checkpoint_steps: 16
decoding:
  min_tokens: 4
  max_tokens: 96
  no_repeat_tokens: 0
  requested_candidates: 4
  guard_sentiment: true
rerank:
  empathy: 1
  consensus: 0
  context: 0
  length: 0
  levels: 4
  order: 0.1
search:
  query: question
  min_need: 0.1
  passages: 3
  quotes: 3
  notice: ""  # quoting says so
llm:
  exemplars: 0  # these hold nothing that an LLM lacks, and a small one takes their details for the user's
serve:
  batch_size: 8
  exemplar_text: true  # they hold no real person's words
