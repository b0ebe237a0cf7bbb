"""Converts between DataFrames and the tensors of an AppendEventsRequest."""

import numpy as np
import pandas as pd
import pyarrow

from podium.arrays import Array
from podium.errors import InputError
from podium.parsing import NUMBER_STYLE_KEY, to_text
from podium.preemption import allow_preemption
from podium_serve.wire.messages import AppendRequest, Message
from podium_serve.wire.tensors import add_tensors, check_input_count, pair_with_raw_contents, read_column

TIME_UNIT = "time_unit"
TIME_ZONE = "time_zone"
DURATION_UNIT = "duration_unit"
"""The parameters of an INT64 tensor that holds times since 1970 UTC, or durations."""


def write_event_frame(frame: pd.DataFrame) -> Message:
    """Return an AppendEventsRequest with the columns of `frame`, from which a step parses the same values."""
    request = AppendRequest()
    for name, column in frame.items():
        values, parameters = _encode_column(column)
        add_tensors(request.inputs, request.raw_input_contents, {str(name): values})
        for key, value in parameters.items():
            request.inputs[-1].parameters[key].string_param = value
    if style := frame.attrs.get(NUMBER_STYLE_KEY):
        request.parameters[NUMBER_STYLE_KEY].string_param = style
    return request


def _encode_column(column: pd.Series) -> tuple[Array, dict[str, str]]:
    if column.dtype in (object, "category"):
        column = column.astype(object).infer_objects()
    if column.dtype.kind in "mM" and not isinstance(column.dtype, pd.ArrowDtype):
        parameters = {DURATION_UNIT if column.dtype.kind == "m" else TIME_UNIT: column.dt.unit}
        if isinstance(column.dtype, pd.DatetimeTZDtype):
            parameters[TIME_ZONE] = pyarrow.array(column[:0]).type.tz
        return pd.Index(column).asi8, parameters
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy(), {}
    if column.dtype.kind == "f":
        return column.to_numpy(np.float64, na_value=np.nan), {}
    return to_text(column), {}


def count_event_rows(request: Message) -> int:
    """Return the largest row count that a tensor of the AppendEventsRequest `request` declares."""
    return max((tensor.shape[0] for tensor in request.inputs if tensor.shape), default=0)


def read_event_frame(request: Message) -> pd.DataFrame:
    """Return the rows of the AppendEventsRequest `request`.

    Raises:
        InputError: A tensor is invalid, or the tensors differ in length.
    """
    check_input_count(request)
    row_count = count_event_rows(request)
    columns = {}
    for name, (tensor, raw) in pair_with_raw_contents(request.inputs, request.raw_input_contents).items():
        if len(values := read_column(tensor, raw)) != row_count:
            raise InputError(
                f"Column {name!r} has {len(values)} rows, but another has {row_count}. "
                "Send the same number of rows in every column."
            )
        columns[name] = _decode_column(tensor, values)
        allow_preemption()
    # The names are set separately, to halve the time without a preemption point.
    frame = pd.DataFrame(dict(enumerate(columns.values())), pd.RangeIndex(row_count), copy=False)
    allow_preemption()
    frame.columns = pd.Index(list(columns))
    frame.attrs["source"] = "The request"
    if NUMBER_STYLE_KEY in request.parameters:
        frame.attrs[NUMBER_STYLE_KEY] = request.parameters[NUMBER_STYLE_KEY].string_param
    return frame


def _decode_column(tensor: Message, values: Array) -> pd.Series | Array:
    parameters = {key: value.string_param for key, value in tensor.parameters.items()}
    if parameters.keys().isdisjoint([TIME_UNIT, DURATION_UNIT]):
        if values.dtype == object:
            # pandas would otherwise convert the strings to Arrow, and the parsers back.
            return pd.Series(values, dtype=object, copy=False)
        # A copy, since the request's buffer is read-only. pandas has no index of float16.
        return values.astype(np.float32 if values.dtype == np.float16 else values.dtype)
    try:
        if DURATION_UNIT in parameters:
            data_type = pyarrow.duration(parameters[DURATION_UNIT])
        else:
            data_type = pyarrow.timestamp(parameters[TIME_UNIT], parameters.get(TIME_ZONE))
        array = pyarrow.array(values.astype(np.int64, casting="safe"), data_type)
        return (
            array.to_pandas()
            if TIME_ZONE in parameters
            else array.to_numpy(zero_copy_only=False, writable=True)
        )
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"Column {tensor.name!r} is {tensor.datatype} with the parameters {parameters}. "
            "Send INT64 with the unit 's', 'ms', 'us' or 'ns', and an IANA time zone or none."
        ) from error
