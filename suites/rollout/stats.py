"""What the engine tells its stat loggers, which is what Prometheus shows, must have happened."""

from collections import Counter
from typing import Any

from .answers import Answer, Violation
from .configs import Config
from .trace import Mark, Member, Produced, Step, Trace

# vLLM subtracts times of the engine core's clock from those of the wall's.
_CLOCKS_APART_SECONDS = 1


def check_statistics(trace: Trace, answers: dict[Member, Answer], config: Config) -> None:
    schedulers = [each["scheduler"] for each in trace.statistics if each["scheduler"]]
    iterations = [each["iteration"] for each in trace.statistics if each["iteration"]]
    reported: Counter[str] = Counter()
    for stats in schedulers:
        for table in (stats["prefix_cache_stats"], stats["spec_decoding_stats"] or {}):
            reported.update({name: n for name, n in table.items() if isinstance(n, int)})
    reported["num_preempted_reqs"] = sum(each["num_preempted_reqs"] for each in iterations)
    least, more = _counts(trace, answers, config)
    for name in sorted({*least, *more}):
        if not least[name] <= reported[name] <= (most := least[name] + more[name]):
            raise Violation(
                "statistics", f"{name} adds up to {reported[name]}, not {least[name]} to {most}"
            )
    _check_tokens(iterations, answers)
    _check_finished(iterations, answers)
    if schedulers:
        _check_gauges(schedulers, answers)


def _counts(
    trace: Trace, answers: dict[Member, Answer], config: Config
) -> tuple[Counter[str], Counter[str]]:
    """By vLLM's names: what it must have counted, and how much more it may have."""
    least: Counter[str] = Counter(num_preempted_reqs=0, num_drafts=0)
    more: Counter[str] = Counter(reset=1)
    produced: Counter[Member] = Counter()
    running, admitted = set[Member](), set[Member]()

    def look_up(counts: Counter[str], again: bool, tokens: int, hits: int) -> None:
        for name, count in (("requests", 1), ("queries", tokens), ("hits", hits)):
            counts["preempted_" * again + name] += count * ("prefix_caching" in config)

    for event in trace.timeline:
        if isinstance(event, Produced):
            produced[event.member] += event.count
            least["num_drafts"] += bool(event.drafts)
            least["num_draft_tokens"] += (real := sum(token >= 0 for token in event.drafts))
            more["num_draft_tokens"] += len(event.drafts) - real
            least["num_accepted_tokens"] += event.count - 1
            # Drafts past an answer's end count as accepted.
            if produced[event.member] >= len(answers[event.member].tokens):
                more["num_accepted_tokens"] += len(event.drafts) - (event.count - 1)
        elif isinstance(event, Step):
            least["reset"] = max(least["reset"], 1)
            for member in event.preempted:
                # A preemption is reported with the next token.
                told = produced[member] + ("async" in config) < len(answers[member].tokens)
                (least if told else more)["num_preempted_reqs"] += 1
            for member, start, *_ in (slot for slot in event.slots if slot[0] not in running):
                request = answers[member].request
                scored = "prompt_logprobs" in request.sampling
                if not request.sampling.get("skip_reading_prefix_cache", scored):
                    look_up(
                        least, member in admitted, len(request.prompt) + produced[member], start
                    )
                running.add(member)
                admitted.add(member)
            running -= set(event.preempted)
            # The first in the queue is looked up also when it then finds no room.
            for again in {member in admitted for member in event.waiting}:
                look_up(more, again, config.length, config.length)
        elif isinstance(event, Mark) and event.what == "cache cleared":
            more.update(reset=1, num_preempted_reqs=len(running))
            running.clear()
    return least, more


def _check_tokens(iterations: list[dict[str, Any]], answers: dict[Member, Answer]) -> None:
    """The core may have made tokens that came too late for their reader."""
    read = [len(answer.tokens) for answer in answers.values()]
    made = [len(answer.weights) for answer in answers.values()]
    tokens = sum(each["num_generation_tokens"] for each in iterations)
    firsts = sum(len(each["time_to_first_tokens_iter"]) for each in iterations)
    for what, count, least, most in (
        ("generated tokens", tokens, sum(read), sum(made)),
        ("first tokens", firsts, sum(map(bool, read)), len(answers)),
    ):
        if not least <= count <= most:
            raise Violation("statistics", f"{count} {what} are counted, not {least} to {most}")


def _check_finished(iterations: list[dict[str, Any]], answers: dict[Member, Answer]) -> None:
    finished = [each for stats in iterations for each in stats["finished_requests"]]
    reported = Counter(
        (each["finish_reason"], each["num_prompt_tokens"], each["num_generation_tokens"])
        for each in finished
    )
    groups = Counter(
        pair
        for stats in iterations
        for pair in zip(
            stats["n_params_iter"], stats["max_num_generation_tokens_iter"], strict=True
        )
    )
    names = dict.fromkeys(name for name, _ in answers)
    if len(finished) > len(answers) or groups.total() > len(names):
        raise Violation("statistics", "more requests are counted as finished than there were")
    for name in names:
        group = [answer for (of, _), answer in answers.items() if of == name]
        ended = [a for a in group if a.last and a.last.finish_reason not in (None, "abort")]
        for answer in ended:
            reason = str(answer.last and answer.last.finish_reason)
            reported[reason, len(answer.request.prompt), answer.generated] -= 1
            if min(reported.values()) < 0:
                raise Violation("statistics", f"{answer} is not counted as it ended")
        groups[len(group), max(answer.generated for answer in group)] -= ended == group
        if min(groups.values()) < 0:
            raise Violation("statistics", f"{name} is not counted with its n and longest answer")
    asked = {answer.request.sampling["max_tokens"] for answer in answers.values()}
    for each in (each for each in finished if each["finish_reason"] != "abort"):
        if None not in asked and each["max_tokens_param"] not in asked:
            raise Violation("statistics", f"nobody asked for {each['max_tokens_param']} tokens")
        phases = [each[f"{phase}_time"] for phase in ("queued", "prefill", "decode")]
        if min(phases) < 0 or sum(phases) > each["e2e_latency"] + _CLOCKS_APART_SECONDS:
            raise Violation("statistics", f"a request's phases took {phases} s, which cannot be")


def _check_gauges(schedulers: list[dict[str, Any]], answers: dict[Member, Answer]) -> None:
    for stats in schedulers:
        running, usage = stats["num_running_reqs"], stats["kv_cache_usage"]
        if not 0 <= usage <= 1 or (running and not usage):
            raise Violation("statistics", f"{running} running requests use {usage} of the cache")
    gauges = ("num_running_reqs", "num_waiting_reqs", "kv_cache_usage", "running_lora_adapters")
    if left := {name: value for name in gauges if (value := schedulers[-1][name])}:
        raise Violation("statistics", f"with every request ended, they say {left}")
    shown = {
        name for stats in schedulers for name, n in stats["running_lora_adapters"].items() if n
    }
    for answer in answers.values():
        adapter = answer.request.adapter
        if len(answer.tokens) > 1 and adapter is not None and f"lora{adapter}" not in shown:
            raise Violation("statistics", f"{answer}'s adapter is never shown as running")
