"""Turns the finished search into a bundle. It reads the leaderboard and never changes it.

`latency` selects members and retries until the bundle is fast enough, and `graph` builds each bundle.
`quantiles` extends a bundle with the quantiles that the task asks for.
"""
