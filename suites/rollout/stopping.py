"""An answer stops where its settings say, for the stated reason, and its text is its tokens."""

import sys
from collections.abc import Collection
from typing import Any

from .answers import Answer, Violation
from .vocabulary import EOS, SECOND_EOS, decode

Reason = tuple[str, int | str | None]


PAST_A_STOP_STRING = "drafts past a stop string"


def check_stopping(answer: Answer, most_tokens: int, overlooked: Collection[str] = ()) -> None:
    """`most_tokens` is the engine's limit for a prompt and its answer."""
    if not answer.last:
        return
    sampling, tokens = answer.request.sampling, answer.tokens
    stated = answer.last.finish_reason, answer.last.stop_reason
    keeps_stop = sampling.get("include_stop_str_in_output", False)
    skip_special = sampling.get("skip_special_tokens", True)
    spaced = sampling.get("spaces_between_special_tokens", True)
    room = most_tokens - len(answer.request.prompt)
    held_back = 0 if keeps_stop else max(map(len, sampling.get("stop", [""]))) - 1
    held_back = max(held_back, 0) if sampling.get("detokenize", True) else sys.maxsize
    shown = whole = ""
    due: dict[Any, str | None] = {}
    """Each reason that may be given, with the text if a stop string cuts that."""
    for count in range(1, len(tokens) + 1):
        if (
            PAST_A_STOP_STRING in overlooked
            and any(text is not None for text in due.values())
            and answer.drafts[count - 2] is not None
        ):
            break
        if due:
            raise Violation(
                "stopping",
                f"{answer} went on to {len(tokens)} tokens after {next(iter(due))} at {count - 1}",
            )
        reason = _reason(sampling, tokens[:count], room)
        due = {reason: None} if reason else {}
        if reason and reason[0] == "stop" and not keeps_stop:
            continue
        before, whole = shown, decode(tokens[:count], skip_special, spaced)
        # The bytes of an unfinished character are held back.
        shown = shown if whole.endswith("\ufffd") else whole
        if answer.text_by_tokens.get(count, len(shown)) < len(shown) - held_back:
            raise Violation(
                "stream", f"{answer} held back more of {shown!r} than a stop string needs"
            )
        if count > sampling.get("min_tokens", 0):
            due = _stop_strings(sampling.get("stop", []), before, shown, keeps_stop) or due
    if not due:
        due = {("abort", None): None} if answer.may_be_aborted else {}
    if stated not in due and (stated[0] or due.keys() - {("abort", None)}):
        expected = " or ".join(map(str, due)) or "no end yet"
        raise Violation(
            "stopping", f"{answer} ended with {stated} at {len(tokens)} tokens, not {expected}"
        )
    if not sampling.get("detokenize", True):
        shown = whole = ""
    elif (cut := due.get(stated)) is not None:
        shown = whole = cut
    elif not stated[0]:
        shown = ""
    if not (whole.startswith(answer.text) and answer.text.startswith(shown)):
        raise Violation("text", f"{answer} has the text {answer.text!r}, not {whole!r}")


def _reason(sampling: dict[str, Any], tokens: list[int], room: int) -> Reason | None:
    ends = () if sampling.get("ignore_eos") else (EOS, SECOND_EOS)
    if tokens[-1] in (*ends, *sampling.get("stop_token_ids", ())):
        return "stop", None if tokens[-1] in ends[:1] else tokens[-1]
    if len(tokens) >= min(room, sampling.get("max_tokens", 16) or room):
        return "length", None
    detection = sampling.get("repetition_detection")
    if detection and len(tokens) >= sampling.get("min_tokens", 0):
        for size in range(detection.get("min_pattern_size", 1), detection["max_pattern_size"] + 1):
            if tokens[-size * detection["min_count"] :] == tokens[-size:] * detection["min_count"]:
                return "repetition", "repetition_detected"
    return None


def _stop_strings(stops: list[str], before: str, text: str, keeps: bool) -> dict[Any, str | None]:
    """Of those that the newest text completes, the first to begin and the first to end."""
    starts = {stop: text.find(stop, max(0, len(before) - len(stop) + 1)) for stop in stops}
    spans = {stop: (start, start + len(stop)) for stop, start in starts.items() if start >= 0}
    firsts = [min(edges) for edges in zip(*spans.values(), strict=True)]
    return {
        ("stop", stop): text[: end if keeps else start]
        for stop, (start, end) in spans.items()
        if start == firsts[0] or end == firsts[1]
    }
