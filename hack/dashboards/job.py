"""The dashboard of one job: its speed, where its time goes, and what has happened to it."""

from hack.dashboards import grafana
from hack.dashboards.grafana import CLASSES, PHASES, bars, coloured, graph, stat, timeline
from trimtab_operator.api.tuning import Bottleneck

_THIS_JOB = 'job_namespace="$namespace",job_name="$job"'
_COLOURS = "yellow", "green", "blue", "orange", "purple", "red", "gray", "light-blue"
_BOTTLENECKS = dict(zip(Bottleneck, _COLOURS, strict=True))


def _metric(name: str, by: str = "") -> str:
    """Query a metric of this job. `max` drops the labels that change with the operator's pod."""
    return f"max{f' by ({by}) ' if by else ''}(trimtab_job_{name}{{{_THIS_JOB}}})"


def render() -> str:
    classes, unknown = _metric("gpu_seconds_total", "class"), _metric("unknown_gpu_seconds")
    recent = {
        "{{class}}": f"rate({classes}[5m:15s])",
        "unknown": f"clamp_min(delta({unknown}[5m:15s]), 0) / 300",
    }
    lifetime = {"{{class}}": f"{classes} / 3600", "unknown": f"{unknown} / 3600"}
    throughput = {"samples": _metric("samples_per_second"), "tokens": _metric("tokens_per_second")}
    efficiency = {
        "scaling efficiency": _metric("scaling_efficiency_ratio"),
        "model FLOPs utilization": _metric("model_flops_utilization_ratio"),
    }
    size = {
        "pods wanted": _metric("wanted_pods"),
        "pods training": _metric("training_pods"),
        "suspect nodes": _metric("suspect_nodes"),
        "benched GPUs": _metric("benched_gpus"),
    }
    faults = {
        "interruptions": _metric("interruptions_total"),
        "restarts": _metric("restarts_total"),
        "retries used": _metric("retries"),
        "latest save failed": _metric("checkpoint_failed"),
    }
    rows = [
        [
            stat("Phase", _metric("phase", "phase"), label="phase"),
            stat("Level", _metric("level", "level"), label="level"),
            stat("Step", _metric("step")),
            stat("Step time", _metric("step_duration_seconds"), "s"),
            stat("Bottleneck", _metric("bottleneck", "bottleneck"), label="bottleneck"),
            stat("Goodput", _metric("goodput_ratio"), "percentunit", absent="unknown"),
            stat("GPUs", _metric("gpus")),
            stat("Queued for", _metric("queued_seconds_total"), "s"),
        ],
        [
            timeline("Phase over time", f"trimtab_job_phase{{{_THIS_JOB}", "phase", PHASES),
            timeline(
                "Bottleneck over time",
                f"trimtab_job_bottleneck{{{_THIS_JOB}",
                "bottleneck",
                _BOTTLENECKS,
            ),
        ],
        "Goodput",
        [
            coloured(graph("GPUs by class, over 5 minutes", recent, stacked=True), CLASSES),
            coloured(bars("GPU-hours by class, over the job's life", lifetime, "none"), CLASSES),
        ],
        "Speed",
        [
            graph(
                "Where a step's time goes",
                {"{{part}}": _metric("step_part_seconds", "part")},
                "s",
                stacked=True,
            ),
            grafana.on_right(graph("Throughput, each second", throughput), "tokens"),
        ],
        [
            graph("Efficiency", efficiency, "percentunit"),
            graph("Knobs", {"{{knob}}": _metric("knob", "knob")}),
        ],
        "Progress and faults",
        [
            graph("Steps", {"committed": _metric("step"), "saved": _metric("checkpoint_step")}),
            graph("Size", size),
            graph("Faults", faults),
        ],
    ]
    variables = [
        grafana.variable("namespace", "trimtab_job_phase", "job_namespace"),
        grafana.variable("job", 'trimtab_job_phase{job_namespace="$namespace"}', "job_name"),
    ]
    return grafana.dashboard("job", rows, variables)
