"""Models that read the term arrays from the "text" operator, beside the ordinary features.

`tfidf` and `siamese` declare the models. They import `tfidf_solver` and `siamese_module` only to train.
"""
