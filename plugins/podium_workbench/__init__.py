"""Tools for competitors and plugin authors: Kaggle downloads, data checks, the run log and a template."""

from podium import hookimpl
from podium.hooks import Registered


@hookimpl
def podium_commands() -> Registered:
    """Register the workbench's commands."""
    functions = {
        "init": "init_task",
        "check": "check_task",
        "score": "score_submission",
        "runs": "list_runs",
        "blend": "blend_runs",
        "new-plugin": "create_plugin",
    }
    return {name: f"podium_workbench.commands:{function}" for name, function in functions.items()}


@hookimpl
def podium_formats() -> Registered:
    """Register Kaggle downloads and sample submissions as formats."""
    return {
        "kaggle": "podium_workbench.kaggle.task_inference:KaggleFormat",
        "sample": "podium_workbench.kaggle.sample_submission:SampleFormat",
    }


@hookimpl
def podium_checks() -> Registered:
    """Register the data checks."""
    functions = {
        "giveaways": "find_target_leaks",
        "duplicates": "find_duplicate_rows",
        "straddling": "find_entities_across_folds",
        "drift": "find_drift",
    }
    return {name: f"podium_workbench.checks:{function}" for name, function in functions.items()}


@hookimpl
def podium_steps() -> Registered:
    """Register the steps that run the bundles inside a blend, and a plugin's pandas function."""
    return {
        "nested": "podium.bundle.nested_step:NestedBundles",
        "function": "podium.adapters.function:FunctionStep",
    }


@hookimpl
def podium_listeners() -> Registered:
    """Register experiment tracking."""
    return {"mlflow": "podium_workbench.tracking:MlflowListener"}
