"""Finding exemplars: the encoder, the retriever and the sharded index."""
