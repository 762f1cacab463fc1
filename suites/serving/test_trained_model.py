"""A trained model makes sense, which a random one cannot show."""

import re

import pytest

from vhil import assert_matches, deferred_imports

with deferred_imports():
    from . import workloads

# Each question, and what a sane answer holds.
QUESTIONS = {
    "What is the capital of France?": r"Paris",
    "What is the largest planet in the solar system?": r"Jupiter",
    "中国的首都是哪里？": r"[\u4e00-\u9fff]{2}",  # noqa: RUF001
}


@pytest.mark.nightly
def test_answers_are_sane_and_alike_when_compiled(start_server, models, reference, target, record):
    if target.profile.models.trained.hub and "hub" not in target.capabilities:
        pytest.skip("needs hub (a model hub), or a folder for the trained model")
    if not {"compile", "graphs"} & target.capabilities:
        pytest.skip("needs compile or graphs")
    model = models.get("trained")
    eager = None

    for mode in ("eager", "full" if "graphs" in target.capabilities else "compile"):
        server = start_server(model, mode=mode)
        answers = [
            server.ask(workloads.ask, question, 24, False, None, False) for question in QUESTIONS
        ]
        server.close()

        record.evidence(**{mode: [answer["text"] for answer in answers]})
        for (question, sane), answer in zip(QUESTIONS.items(), answers, strict=True):
            assert re.search(sane, answer["text"]), f"{mode}: {question} -> {answer['text']!r}"
        outputs = [answer["generation"] for answer in answers]
        assert_matches(outputs, reference(model), label=f"the {mode} server", baseline=eager)
        eager = outputs
