"""Node classification: graph features for any model, and hierarchical ensembles of graph networks."""

from podium import hookimpl
from podium.hooks import Registered

PODIUM_KINDS = ("graph",)

_FAMILIES = ("gcn", "gat", "appnp", "tagcn", "dna", "sage", "graphmix", "grand", "gcnii", "resgnn")


@hookimpl
def podium_domains() -> Registered:
    """Register the `graph` kind."""
    return {"graph": "podium_graph.domain:GraphDomain"}


@hookimpl
def podium_operators() -> Registered:
    """Register the graph feature operators and the proxy evaluation."""
    return {
        "structure": "podium_graph.features.operators:Structure",
        "diffusion": "podium_graph.features.operators:Diffusion",
        "label_propagation": "podium_graph.features.operators:LabelPropagation",
        "proxy": "podium_graph.models.proxy_operator:ProxyEvaluation",
    }


@hookimpl
def podium_models() -> Registered:
    """Register SGC, the hierarchical ensemble and each network family."""
    return {
        "sgc": "podium_graph.models.sgc:SGC",
        "hierarchy": "podium_graph.models.gnn:Hierarchy",
        **{name: f"podium_graph.models.gnn:{name}" for name in _FAMILIES},
    }


@hookimpl
def podium_steps() -> Registered:
    """Register the step that looks up nodes."""
    return {"node_lookup": "podium_graph.step:NodeLookup"}


@hookimpl
def podium_formats() -> Registered:
    """Register the AutoGraph contest format."""
    return {"autograph": "podium_graph.formats:AutoGraph"}
