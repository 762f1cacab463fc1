"""A pass about compiling, graphs or drafts needs proof that they were used."""

from collections.abc import Sequence

from vhil.checks.record import Record
from vhil.core.engine_spec import Activity, Mode, Startup


def assert_ran_as(
    mode: Mode, startup: Sequence[Startup], activity: Sequence[Activity], record: Record
) -> None:
    """vLLM lowers a mode that it cannot honour without an error."""
    __tracebackhide__ = True
    ranks = list(zip(startup, activity, strict=True))
    record.evidence(
        **{
            mode: {
                "graphs_traced": [start.graphs_traced for start in startup],
                "graph_mode": startup[0].graph_mode,
                "replays": [did.replays for did in activity],
                "full_graph_passes": [did.full_graph_passes for did in activity],
                "piecewise_passes": [did.piecewise_passes for did in activity],
                "eager_layers": [did.eager_layers for did in activity],
                "batch_sizes": sorted(activity[0].batch_sizes),
            }
        }
    )
    for rank, (start, did) in enumerate(ranks):
        if lack := _lack(mode, start, did):
            raise AssertionError(f"rank {rank} did not run as {mode}: {lack}")
    if startup[0].has_drafter or startup[-1].has_drafter:
        record.evidence(accepted_drafts=[did.accepted_drafts for did in activity])
        if not any(did.accepted_drafts for did in activity):
            raise AssertionError("the engine has a drafter, and accepted none of its drafts")


def _lack(mode: Mode, start: Startup, did: Activity) -> str | None:
    if not did.steps and not did.dummy_batches:
        return "it ran nothing"
    if mode in ("eager", "compile") and did.replays:
        return f"it replayed {did.replays} graphs"
    if mode == "eager":
        return None if did.eager_layers else "the interpreter ran no layer"
    if mode == "compile" or not start.breakable_graphs:
        if not start.graphs_traced:
            return "nothing was compiled"
        if did.eager_layers:
            return f"the interpreter ran {did.eager_layers} layers"
    if mode != "compile" and mode.upper() not in start.graph_mode:
        return f"vLLM lowered the graph mode to {start.graph_mode}"
    if mode != "compile" and not did.replays:
        return "no graph was replayed"
    if mode == "full_and_piecewise" and not (did.full_graph_passes and did.piecewise_passes):
        return f"no {'piecewise' if did.full_graph_passes else 'full'} graph was replayed"
    return None
