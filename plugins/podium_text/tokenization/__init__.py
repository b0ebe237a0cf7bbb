"""Converts texts to arrays of hashed terms.

`words` splits and stems one text. `batch` holds many texts and their views (words, n-grams) as the flat
arrays of `term_arrays`. `document_frequency` counts terms for TF-IDF, and `vocabulary` builds the padded
arrays that the models read.
"""
