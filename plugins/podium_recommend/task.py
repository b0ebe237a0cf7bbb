"""The keys of a recommend task."""

from typing import Literal, Self

from pydantic import Field, model_validator

from podium.task import DomainTask, Names

DEFAULT_REFIT_FRACTION = 0.02
MIN_CLICKS_FOR_DEFERRED_FIT = 100_000
"""The graphs of a smaller log are fitted in about a second, so by default every refresh fits them."""
_UNSUPPORTED_KEYS = ("id", "target", "group", "query", "weight", "text_pairs", "test_prior", "positive_label")


class RecommendTask(DomainTask):
    """A recommendation task: `train` holds clicks, and `test` holds queries.

    Attributes:
        user: The column of user ids.
        item: The column of item ids.
        k: The list length. None uses the metric's depth.
        candidates: The number of items to rank per query. None gives k + 70.
        candidate_sources: The names of the sources to use. None uses all.
        allow_seen: Whether a user's earlier items may be recommended. None infers it from the repeat rate.
        holdout: What a validation query must predict: one of a user's "last" clicks, the first click after a
            "time", or all items in a "window" after it. None infers it from the log and the test's times.
        window: The duration of that window, such as "7d", or a number if `time` is not a date. Setting it
            implies holdout = "window". None gives a week, or a twelfth of a short or undated log.
        rare_weight: The loss weight of a rare true item. None gives 6.5 for a `_half` metric, otherwise 1.
        rare_boost: The factor on the scores of rare items. None tunes it.
        refit_fraction: The fraction by which refreshes must grow the log before its graphs are fitted again.
            None gives 0.02, or 0 for a log of fewer than 100,000 clicks.
    """

    kind: str = "recommend"
    user: str = "user"
    item: str = "item"
    k: int | None = Field(None, ge=1, le=1000)
    candidates: int | None = Field(None, ge=1, le=5000)
    candidate_sources: Names | None = None
    allow_seen: bool | None = None
    holdout: Literal["last", "time", "window"] | None = None
    window: float | str | None = None
    rare_weight: float | None = Field(None, gt=0, le=1e3)
    rare_boost: float | None = Field(None, ge=1e-6, le=1e6)
    refit_fraction: float | None = Field(None, ge=0, le=1)

    def resolve_refit_fraction(self, click_count: int) -> float:
        """Return `refit_fraction`, or its default for a log of `click_count` clicks."""
        if self.refit_fraction is not None:
            return self.refit_fraction
        return DEFAULT_REFIT_FRACTION if click_count >= MIN_CLICKS_FOR_DEFERRED_FIT else 0.0

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        for key in filter(lambda key: getattr(self, key), _UNSUPPORTED_KEYS):
            raise ValueError(
                f"a recommend task has no use for {key!r}, got {getattr(self, key)!r}. "
                "Remove it, and name the `user` and `item` columns"
            )
        if len({self.user, self.item, self.time}) < 3:
            raise ValueError(
                f"`user`, `item` and `time` must name different columns, got {self.user!r}, "
                f"{self.item!r} and {self.time!r}"
            )
        if self.time_per not in (None, self.user):
            raise ValueError(
                f"time_per is {self.time_per!r}. It can only be the user's column, {self.user!r}"
            )
        if self.window is not None and self.holdout not in (None, "window"):
            raise ValueError(
                f"window is {self.window!r}, but holdout is {self.holdout!r}. Remove one of them"
            )
        holdout = self.holdout if self.window is None else "window"
        if holdout in ("time", "window") and (self.time is None or self.time_per):
            raise ValueError(
                f'holdout = "{holdout}" needs a `time` that compares across users, got time={self.time!r} '
                f'and time_per={self.time_per!r}. Use holdout = "last"'
            )
        for name, table in self.tables.items():
            if not table.parent and not set(table.on) <= {self.user, self.item}:
                raise ValueError(
                    f"table {name!r} is joined on {table.on}. Join it on {self.user!r}, {self.item!r} or both"
                )
        return self
