"""Makes a model's folder with no weights, for the tests that start no engine."""

from pathlib import Path

from transformers import AutoConfig, AutoTokenizer


def make_chat_model(
    folder: Path, tokenizer_of: Path, model_type: str, special: tuple[str, ...], template: str
) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    architectures = ["ScriptedForCausalLM"]
    AutoConfig.for_model(model_type, architectures=architectures).save_pretrained(folder)
