"""Click prediction: factorisation machines, attention over behaviour, and position bias."""

from podium import hookimpl
from podium.hooks import Registered


@hookimpl
def podium_domains() -> Registered:
    """Register the "ctr" domain."""
    return {"ctr": "podium_ctr.domain:CtrDomain"}


@hookimpl
def podium_operators() -> Registered:
    """Register the operator that computes behaviour features."""
    return {"behaviour": "podium_ctr.behaviour.operator:BehaviourOperator"}


@hookimpl
def podium_models() -> Registered:
    """Register the factorisation machines and the click networks."""
    return {
        "fm": "podium_ctr.fm.models:FM",
        "ffm": "podium_ctr.fm.models:FFM",
        "deepfm": "podium_ctr.networks.models:DeepFM",
        "wide_deep": "podium_ctr.networks.models:WideDeep",
        "din": "podium_ctr.networks.models:DIN",
        "dpin": "podium_ctr.networks.models:DPIN",
        "leaf_network": "podium_ctr.networks.leaf_network:LeafNetwork",
        "multi_task": "podium_ctr.networks.training_only:MultiTask",
        "privileged_student": "podium_ctr.networks.training_only:PrivilegedStudent",
    }


@hookimpl
def podium_metrics() -> Registered:
    """Register group AUC and the calibration error."""
    return {"group_auc": "podium_ctr.metrics:GROUP_AUC", "calibration": "podium_ctr.metrics:CALIBRATION"}


@hookimpl
def podium_steps() -> Registered:
    """Register the steps that a bundle runs before its graph."""
    return {
        "tokens": "podium_ctr.sparse.multi_valued:TokenStep",
        "top_position": "podium_ctr.position_step:TopPositionStep",
        "behaviour": "podium_ctr.behaviour.step:BehaviourStep",
    }


@hookimpl
def podium_formats() -> Registered:
    """Register the libffm and Outbrain formats."""
    return {"libffm": "podium_ctr.formats:LibffmFormat", "outbrain": "podium_ctr.formats:OutbrainFormat"}


@hookimpl
def podium_commands() -> Registered:
    """Register `podium ffm`."""
    return {"ffm": "podium_ctr.cli:train_ffm"}
