"""The graph neural networks. Every module here imports PyTorch, so only training workers load them.

`modules` builds networks from `layers` and `message_passing`, and `training` fits one. `proxy_evaluation`
ranks the families with the proxy from `proxy_selection`, `ensemble_search` trains and weights the best, and
`weighted_ensemble` applies `correct_and_smooth` and exports the result.
"""
