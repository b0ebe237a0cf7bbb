"""The models of a worker.

`repository` loads what `discovery` finds: a `bundle_model`, which scores by `batching`, or an `onnx_model`.
`rollout` selects the version that answers a request.
"""
