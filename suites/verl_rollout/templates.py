"""Chat templates that end a turn in each of the ways that verl has to join turns at."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Template:
    model_type: str
    """verl chooses by this how to join turns."""
    start: str
    """Of a turn, with `{}` for its role."""
    end: str
    stop: str
    """What the model says last before a tool's turn."""
    special: tuple[str, ...]

    @property
    def jinja(self) -> str:
        def start(role: str) -> str:
            return self.start.replace("{}", role)

        # Tools that answer one turn share a turn, as in Qwen's and GLM's own templates.
        return (
            f"{{% if tools %}}{start('system')}"
            "{% for tool in tools %}{{ tool.function.name }};{% endfor %}"
            f"{self.end}{{% endif %}}"
            "{% for message in messages %}{% if message.role == 'tool' %}"
            f"{{% if loop.previtem.role != 'tool' %}}{start('observation')}{{% endif %}}"
            "<tool_response>{{ message.content }}</tool_response>"
            f"{{% if loop.last or loop.nextitem.role != 'tool' %}}{self.end}{{% endif %}}"
            f"{{% else %}}{start('{{ message.role }}')}{{{{ message.content }}}}"
            "{% for call in message.tool_calls or [] %}"
            "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
            f"{self.end}{{% endif %}}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{start('assistant')}"
            "{{ preamble or '' }}{% endif %}"
        )


_CHATML = "<|im_start|>{}\n", "<|im_end|>\n", "<|im_end|>", ()
_GLM_ROLES = "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"
TEMPLATES = {
    # A newline follows the last token that the model says.
    "qwen": Template("qwen3", *_CHATML),
    # Nothing does.
    "llama": Template("llama", "<|start|>{}\n\n", "<|eot|>", "<|eot|>", ("<|start|>", "<|eot|>")),
    # The model itself opens the next turn.
    "glm": Template("glm4_moe", "<|{}|>\n", "", "<|observation|>", _GLM_ROLES),
    # As SmolLM2 and Hermes are.
    "llama-with-chatml": Template("llama", *_CHATML),
}
