import pytest

import podium_graph
from podium.testing import conformance

OPERATORS = {"structure", "diffusion", "label_propagation", "proxy"}
NETWORKS = {
    "hierarchy",
    "gcn",
    "gat",
    "appnp",
    "tagcn",
    "dna",
    "sage",
    "graphmix",
    "grand",
    "gcnii",
    "resgnn",
}


@pytest.mark.slow
def test_graph_plugin_passes_conformance_checks(make_graph):
    settings = {name: {"members": 1, "epochs": 10, "width": 16} for name in NETWORKS}
    settings["proxy"] = {"calibrate": False}
    checks = conformance(podium_graph, make_graph(node_count=240).build_task(folds=3, settings=settings))
    assert {check.part for check in checks} == OPERATORS | NETWORKS | {"sgc"}
    for check in checks:
        check()
