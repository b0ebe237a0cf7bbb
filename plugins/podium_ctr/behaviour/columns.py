"""The columns that attention reads. DIN runs on any domain's examples that carry the first two.

There are N examples, each with its user's latest L events, newest first. An item is described by T tokens:
integers from 1 for its id, tags and the like, in any order. Token 0 is padding, and an event whose
tokens are all 0 is absent.
"""

HISTORY = "behaviour.history"
"""[N, L, T] integers: the tokens of each clicked item."""
CANDIDATE = "behaviour.candidate"
"""[N, T] integers: the tokens of the item to score."""
RELATIONS = "behaviour.relations"
"""Optional, [N, L, R] floats of about unit size: each event's similarities to the candidate, and its age."""
PLACES = "behaviour.places"
"""Optional, [N, L, 2, P] floats: each clicked item's proximity to the request, and to the candidate."""
POSITIONS = "behaviour.positions"
"""Optional, [N, L] floats: the position at which each click happened, or NaN."""

MATCHES = "behaviour.matches"
"""[N, M] floats: summaries of the relations, for models that read only the matrix."""

ALL = (HISTORY, CANDIDATE, RELATIONS, PLACES, POSITIONS)
