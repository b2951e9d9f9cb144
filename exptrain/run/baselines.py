"""Whether a run did better than the methods that need no training."""

from exptrain.storage.folder import Summary

_COMPARED_BY = {"accuracy": 1, "psnr": 1, "mse": -1}
"""The first of these metrics that both have decides. The sign says which way is better."""


def scored_part(summary: Summary) -> str:
    return "test" if summary["samples"].get("test") else "val"


def not_beaten(summary: Summary) -> list[str]:
    """A sentence for each baseline that is as good as the model, or better."""
    part, found = scored_part(summary), []
    for name, theirs in summary["baselines"].items():
        ours = {metric: value for metric, value in summary[part].items() if None not in (value, theirs.get(metric))}
        metric = next((metric for metric in _COMPARED_BY if metric in ours), None)
        # The two are summed in different orders and precisions, so a tie need not be exact.
        if metric and _COMPARED_BY[metric] * (ours[metric] - theirs[metric]) <= 1e-6 * abs(theirs[metric]):
            found.append(
                f"The model did not beat the baseline {name}: its {part}/{metric} is {ours[metric]:.4g}, against "
                f"{theirs[metric]:.4g}."
            )
    return found
