"""Shapes a submission like the contest's sample: its header, row order and label spelling."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, override

import numpy as np
import pandas as pd

from podium.domains import Format
from podium.errors import InputError
from podium.examples import Examples
from podium.output_spec import QuantileOutput
from podium.parsing import to_text
from podium.reading import read_batches, read_table
from podium.schema import align_rows_by_id, drop_saved_index, find_column, require_columns
from podium_workbench.kaggle.compound_ids import find_compound_id, join_columns

log = logging.getLogger("podium")

type Origin = tuple[str, str]
"""Where a column comes from: an "answer", its "complement" to 1, a column of the "row", or the "sample";
a "constant", whose value stands in place of a name; or the "compound" id that the layout describes."""

LIST_ITEM = re.compile(r"""[^\s,;|\[\]'"]+""")
"""One item in a sample's list, such as "7 12" or "['a', 'b']"."""


class SampleFormat(Format):
    """The submission format that a task's `sample_submission` defines."""

    gathers = False

    @override
    def needs_all_rows(self, layout: dict[str, Any]) -> bool:
        """Return whether rows are numbered or ordered by the sample, which a batch alone cannot do."""
        return bool(layout.get("own") or layout.get("order"))

    @override
    def layout(self, examples: Examples, test: pd.DataFrame | None) -> dict[str, Any]:
        if (source := examples.task.sample_submission) is None:
            raise InputError('format = "sample" needs the file. Name it with `sample_submission`.')
        sample = drop_saved_index(read_table(source))
        answer = examples.answer
        compound_id = None if test is None else find_compound_id(sample, test)
        origins = _find_origins(sample, examples, test, has_compound_id=compound_id is not None)
        layout: dict[str, Any] = {"id": answer.id, "origins": origins, "spellings": {}}
        if compound_id:
            layout["compound_id"] = compound_id
        if answer.output == "items":
            layout["list_delimiters"] = _find_list_delimiters(sample[sample.columns[-1]])
        if answer.output == "label" and examples.metric.postprocess != "top_k":
            answer_columns = [name for name, (kind, _) in origins.items() if kind == "answer"]
            layout["spellings"] = infer_label_spellings(
                examples.classes, pd.unique(sample[answer_columns].to_numpy(str).ravel())
            )
        if test is not None:
            layout |= _find_row_order(sample, test, layout)
        return layout

    @override
    def shape(self, answers: pd.DataFrame, rows: pd.DataFrame, layout: dict[str, Any]) -> pd.DataFrame:
        def build_column(kind: str, name: str) -> Any:
            if kind == "row":
                return require_columns(rows, [name])[name]
            if kind == "constant":
                return name
            if kind == "sample":
                return _select_sample_ids(layout["own"][name], rows.index)
            if kind == "compound":
                return join_columns(rows, **layout["compound_id"])
            values = answers[name]
            if delimiters := layout.get("list_delimiters"):
                prefix, separator, suffix = delimiters
                return prefix + values.str.replace(" ", separator) + suffix
            return 1 - values if kind == "complement" else values.map(layout["spellings"] or (lambda x: x))

        def has_columns(names: list[str]) -> bool:
            return all(find_column(rows, name) for name in names)

        present = {
            header: (kind, name)
            for header, (kind, name) in layout["origins"].items()
            if (kind != "row" or has_columns([name]))
            and (kind != "compound" or has_columns(layout["compound_id"]["columns"]))
        }
        shaped = pd.DataFrame(
            {header: build_column(*origin) for header, origin in present.items()}, rows.index
        )
        order_key = layout.get("order_key") or {"columns": [layout["id"]]}
        if (order := layout.get("order")) and has_columns(order_key["columns"]):
            ids = pd.Index(join_columns(rows, **order_key))
            if len(ids) == len(order) and ids.is_unique and (indices := ids.get_indexer(order)).min() >= 0:
                return shaped.iloc[indices]
        return shaped


def _select_sample_ids(sample_ids: list[str], index: pd.Index) -> list[str]:
    """Return the sample's ids for the rows at `index`. Rows beyond the sample continue its numbering."""
    start = index.start if isinstance(index, pd.RangeIndex) and len(index) != len(sample_ids) else 0
    last_number = int(sample_ids[-1]) if sample_ids and sample_ids[-1].isdecimal() else len(sample_ids)
    return [
        sample_ids[row] if 0 <= row < len(sample_ids) else str(last_number + row - len(sample_ids) + 1)
        for row in range(start, start + len(index))
    ]


def _find_list_delimiters(lists: pd.Series) -> list[str] | None:
    """Return the text before, between and after the items of the first of `lists` that has several."""
    parts = (LIST_ITEM.split(cell) for cell in to_text(lists.head(1000)))
    return next(([part[0], part[1], part[-1]] for part in parts if len(part) > 2), None)


def find_class_columns(header: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """Match each class to a column that has its name, alone or after a prefix such as "Status_".

    Args:
        header: The column names.
        classes: The class labels.

    Returns:
        The column by class label, or {} unless every class has a column of its own.

    >>> find_class_columns(["id", "Status_C", "Status_D"], ["C", "D"])
    {'C': 'Status_C', 'D': 'Status_D'}
    """
    columns = {}
    names = dict(zip(header, normalize_labels(header), strict=True))
    for label, normalized_label in zip(classes, normalize_labels(classes), strict=True):
        exact_matches = (
            [label]
            if label in names
            else [name for name, spelling in names.items() if spelling == normalized_label]
        )
        suffixed = [name for name in names if name.casefold().endswith(f"_{normalized_label}")]
        if not (exact_matches or suffixed):
            return {}
        columns[label] = min(exact_matches or suffixed, key=len)
    return columns if len(set(columns.values())) == len(columns) else {}


def normalize_labels(labels: Iterable[object]) -> list[str]:
    """Return `labels` in a form in which "TRUE" equals "True" and "1.0" equals "1"."""
    return [text.casefold() for text in to_text(pd.Series(map(str, labels), dtype="str"))]


def infer_label_spellings(classes: Sequence[str], sample_labels: Sequence[str]) -> dict[str, str]:
    """Return each class's spelling in the sample, or {} if two classes would get the same one.

    Args:
        classes: The training labels.
        sample_labels: The labels in the sample. Classes that it lacks follow the style of the others.

    >>> infer_label_spellings(["FALSE", "TRUE"], ["False"])
    {'FALSE': 'False', 'TRUE': 'True'}
    """
    normalized_classes = dict(zip(classes, normalize_labels(classes), strict=True))
    sample_spellings = dict(zip(normalize_labels(sample_labels), sample_labels, strict=True))
    known_spellings = {
        label: label if label in sample_labels else sample_spellings[normalized]
        for label, normalized in normalized_classes.items()
        if normalized in sample_spellings
    }
    styles: list[Callable[[str], str]] = [
        str,
        str.title,
        str.lower,
        str.upper,
        normalized_classes.__getitem__,
        lambda label: f"{label}.0",
    ]
    style = next(
        (
            candidate
            for candidate in styles
            if all(candidate(label) == spelling for label, spelling in known_spellings.items())
        ),
        str,
    )
    restyled = {label: known_spellings.get(label, style(label)) for label in classes}
    return restyled if len(set(restyled.values())) == len(classes) else {}


def _find_origins(
    sample: pd.DataFrame, examples: Examples, test: pd.DataFrame | None, *, has_compound_id: bool
) -> dict[str, Origin]:
    answer = examples.answer
    header = list(sample)
    origins: dict[str, Origin] = {}
    if has_compound_id:
        origins[header[0]] = "compound", header[0]
    elif answer.id and (id_header := find_column(sample, answer.id)):
        origins[id_header] = "row", answer.id
    elif answer.id:
        # A recommend task's id is the user, while its sample may list the test's own query ids.
        is_query_id = answer.output == "items" and test is not None and find_column(test, header[0])
        origins[header[0]] = "row", header[0] if is_query_id else answer.id
    spec = examples.get_output_spec()
    quantile_columns = spec.quantile_columns if isinstance(spec, QuantileOutput) else []
    quantile_origins = {
        found: ("answer", name) for name in quantile_columns if (found := find_column(sample, name))
    }
    origins |= quantile_origins
    remaining = [name for name in header if name not in origins]
    # A sample may ask for the quantiles alone.
    if remaining or not quantile_origins:
        origins |= _find_answer_origins(sample[remaining], examples)
    for name in header:
        if name not in origins and test is not None and find_column(test, name):
            origins[name] = "row", name
        elif name not in origins and name == header[0] and test is not None:
            origins[name] = "sample", name
        elif name not in origins and _is_constant_text(sample[name], examples):
            log.warning("The sample's column %r is no target or test column, so it is copied.", name)
            origins[name] = "constant", sample[name].fillna("").iloc[0]
        elif name not in origins:
            raise InputError(
                f"{sample.attrs['source']} has a column {name!r}, which is no target or test column. "
                "Remove it, or add it to `target`."
            )
    return {name: origins[name] for name in header}


def _is_constant_text(column: pd.Series, examples: Examples) -> bool:
    """Return whether a column has one value, which is no number, and training has no such column."""
    values = set(to_text(column))
    is_text = len(values) == 1 and not re.match(r"[-+.]?\d", values.pop())
    return is_text and not find_column(next(read_batches(examples.task.train, 100)), str(column.name))


def _find_answer_origins(sample: pd.DataFrame, examples: Examples) -> dict[str, Origin]:
    answer = examples.answer
    classes = examples.classes
    by_class = find_class_columns(list(sample), classes) if answer.output == "prediction" else {}
    if by_class and len(classes) > 2:
        return {name: ("answer", label) for label, name in by_class.items()}
    if by_class and len(answer.columns) == 1:
        kinds = ("complement", "answer")
        return {name: (kind, answer.columns[0]) for name, kind in zip(by_class.values(), kinds, strict=True)}
    if len(classes) == 2 and answer.output == "prediction" and len(answer.columns) == 1:
        # A single column that is named after the negative class asks for that class's probability.
        is_named = find_column(sample, answer.columns[0]) is not None
        for name in () if is_named else find_class_columns(list(sample), classes[:1]).values():
            return {name: ("complement", answer.columns[0])}
    named = {found: name for name in answer.columns if (found := find_column(sample, name))}
    if not named and len(answer.columns) == 1 and sample.shape[1]:
        named = {sample.columns[-1]: answer.columns[0]}
    if len(named) < len(answer.columns):
        raise InputError(
            f"{sample.attrs['source']} lacks a column for some of {answer.columns[:20]}. "
            "Check `target` and `metric`: for one column of labels, use accuracy or f1."
        )
    return {found: ("answer", name) for found, name in named.items()}


def _find_row_order(sample: pd.DataFrame, test: pd.DataFrame, layout: dict[str, Any]) -> dict[str, Any]:
    """Return the layout keys with the sample's ids, if the test lacks them or orders them differently."""
    origins = layout["origins"]
    row_columns = {header: name for header, (kind, name) in origins.items() if kind == "row"}
    ids = sample.rename(columns=row_columns)
    key = layout["id"] if layout["id"] in row_columns.values() else None
    align_rows_by_id(ids, test, key)
    copied_ids = {
        name: sample[name].astype(str).tolist() for kind, name in origins.values() if kind == "sample"
    }
    order_key = layout.get("compound_id") or {"columns": [key] if key else list(row_columns.values())}
    if not order_key["columns"]:
        return {"own": copied_ids}
    order = to_text(sample[sample.columns[0]]) if "compound_id" in layout else join_columns(ids, **order_key)
    # Copied ids are matched by position, so the rows keep the test's order unless it has an id of its own.
    if (copied_ids and not key) or np.array_equal(order, join_columns(test, **order_key)):
        return {"own": copied_ids}
    return {"own": copied_ids, "order": order.tolist(), "order_key": order_key}
