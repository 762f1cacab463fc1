import pytest

from vhil.core.secrets import redact, redact_arguments, redact_data, remember

# Assembled here, so that secret scanners pass over this file.
BODY = "Zq7" * 12


@pytest.mark.parametrize(
    "template",
    [
        "HF_TOKEN={}",
        "export AWS_SECRET_ACCESS_KEY='a {} b'",
        "WANDB_API_KEY = {}",
        "DB_PASSWORD_PROD={}",
        "OBS_SK={}",
        '{{"apiKey": "{}", "n": 1}}',
        '{{\\"hf_token\\": \\"{}\\"}}',
        "password: {}",
        "vllm serve --api-key {} --port 1",
        "--env=MY_TOKEN={}",
        "https://user:{}@example.com/simple",
        "https://user:p@{}@example.com",
        "git+https://{}@example.com/a.git@main",
        "https://example.com/f?X-Amz-Signature={}&part=1",
        "https://example.com/f?key={}",
        "Authorization: Basic {}",
        "sent Bearer {}",
        "using hf_{}.",
        "ghp_{}",
        "non-default args: {{'api_key': ['{0}', '{0}'], 'port': 1}}",
        "password=b'{}'",
        "api_key: str = '{}'",
        "os.environ['HF_TOKEN'] = '{}'",
        "['serve', '--api-key', '{}']",
        "--api-key {0} {0} --port 1",
        "TEST_API_KEY={}",
        "HF_TOKEN_READ={}",
        "CI_JOB_JWT={}",
        "token: {}",
        "{}" + "Ab/+" * 7 + "\n-----END PRIVATE KEY-----",
        "sk-proj-{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_is_hidden(template):
    hidden = redact(template.format(BODY))
    assert "Zq7" not in hidden
    assert "[redacted]" in hidden
    assert redact(hidden) == hidden


@pytest.mark.parametrize(
    "text",
    [
        "--max-num-batched-tokens 512 max_tokens=16 eos_token=</s> TOKENIZERS_PARALLELISM=true",
        "suites/serving/test_api.py::test_first_token::case",
        "KeyError: 'weight'; key=model.layers.0",
        "https://example.com/a@main and someone@example.com",
        "commit 08739a35ceb819af562604620cb7a6a5680d7595 on GPU-5ab1c2d3-0000-1111",
        "expected_token=5 got_token=151643 Logprob(decoded_token='Hello') {'output_token': 7}",
        "forward_pass=True, hf_token=None, api_key='', signature: (self, x) data.prompt_key=prompt",
        "sha256 " + "5ab1c2d3" * 8,
        "disk-usage-of-the-shared-folder PWD=/home/ci",
    ],
)
def test_innocent_text_is_kept(text):
    assert redact(text) == text


def test_an_inherited_secret_is_hidden_wherever_it_appears(monkeypatch):
    monkeypatch.setenv("CI_JOB_TOKEN", "plain words")
    monkeypatch.setenv("USE_AUTH", "1")
    monkeypatch.setenv("BUILDKITE_STEP_KEY", "failed")
    remember()
    assert redact("1 failed for plain words.") == "1 failed for [redacted]."


def test_arguments_keep_their_shape():
    argv = ["run", "--token", "a b", "--api-key=c d", "+hub.password=e f", "-k", "token", "x"]
    assert redact_arguments([*argv, "--no-auth", "--tier", "http://u:p@h/"]) == [
        *["run", "--token", "[redacted]", "--api-key=[redacted]", "+hub.password=[redacted]"],
        *["-k", "token", "x", "--no-auth", "--tier", "http://[redacted]@h/"],
    ]


def test_a_test_s_own_names_are_not_taken_for_vhil_s():
    evidence = {"api_key": [BODY], "argv": ["--api-key", BODY], "suite": f"hf_{BODY}"}
    innocent = {"measurements": {"rerun": {"value": 1}}, "evidence": {"decoded_token": " Paris is"}}

    assert BODY not in str(redact_data({"evidence": evidence}))
    assert redact_data(innocent) == innocent
