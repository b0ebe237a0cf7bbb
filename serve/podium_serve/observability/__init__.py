"""JSON logs and Prometheus metrics. Workers collect metrics, and the supervisor serves them over HTTP."""
