"""The wire format: protobuf `messages` hold `tensors`, which `signature` converts to and from rows.

`fast_decoder` skips the validation of a request whose tensor headers have been validated before.
"""
