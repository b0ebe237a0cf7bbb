"""Format-specific parts of `podium.reading`.

`delimited` turns a text file into rows of strings, `headers` turns those rows into named frames, and
`writers` writes frames in the format of a file's suffix.
"""
