from vhil import assert_matches, prompts


def test_cache_is_dropped(start_engine, trainer, models, reference, record):
    engine = start_engine(models.dense(seed=0))
    long_prompt = prompts(1, length=400)
    engine.generate(long_prompt)
    [again] = engine.generate(long_prompt)
    assert again.cached_tokens > 0, "the prefix cache was not hit"
    record.evidence(cached_tokens=again.cached_tokens)
    new = models.dense(seed=1)

    trainer(new).sync_to(engine)

    assert_matches(engine.generate(long_prompt), reference(new))
