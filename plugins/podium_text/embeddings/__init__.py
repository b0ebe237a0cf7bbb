"""The features of the "sentence_encoder" operator.

`settings` locates a pretrained model, `encoder` runs it to get token embeddings, and `step` reduces those to
principal components and pair similarities.
"""
