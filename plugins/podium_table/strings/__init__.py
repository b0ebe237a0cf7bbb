"""Features from the structure of string columns: delimited parts, lists and ordinal words.

`expressions` splits and matches strings inside the ONNX graph, so a bundle needs no step. `layout` infers how
a column is delimited, `operator` builds its features, and `identifiers` makes id columns available to it.
"""
