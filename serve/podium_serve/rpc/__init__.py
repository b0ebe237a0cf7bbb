"""The gRPC layer of a worker.

A call passes `load_shedding` and authentication in `server`, and `service` dispatches it. `inference` handles
a request, from `callback_dispatch` or `streaming`, within the limits of `admission`, and copies it to
`shadow`.
"""
