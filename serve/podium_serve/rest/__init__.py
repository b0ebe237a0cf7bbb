"""The REST layer of a worker, which is imported only with `--http-port`.

`server` runs `application`, whose routes call the same handlers as gRPC. `codec` converts their bodies.
"""
