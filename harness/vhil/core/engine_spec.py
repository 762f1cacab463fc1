"""The engine that a test asks for. Both sides read this, so it imports no part of the stack."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vhil.core.messages import Call

Mode = Literal["eager", "compile", "piecewise", "full", "full_and_piecewise"]
Runner = Literal["v1", "v2"]
PauseMode = Literal["abort", "wait", "keep"]
Transport = Literal["device_ipc", "shared_memory"]

CAPTURE_SIZES = (1, 2, 4, 8)
RELOADS_VARIABLE = "VHIL_ENGINE_RELOADS"
SHORTEST_CONTEXT = 640
"""What the built-in tests need, and the most tokens in one step."""
_GRAPH_MODES = {
    "compile": "NONE",
    "piecewise": "PIECEWISE",
    "full": "FULL_DECODE_ONLY",
    "full_and_piecewise": "FULL_AND_PIECEWISE",
}


@dataclass(frozen=True)
class EngineSpec:
    model: str
    dtype: str
    kv_cache_mb: int
    context: int = SHORTEST_CONTEXT
    """`max_model_len`, unless an argument sets that."""
    tensor_parallel: int = 1
    data_parallel: int = 1
    mode: Mode = "eager"
    model_runner: Runner | None = None
    """None leaves the choice to vLLM, which makes it by the model's architecture."""
    verl: bool = False
    """Its workers have verl's extension, and can take weights from a trainer."""
    verl_config: dict[str, Any] | None = None
    """If not None, verl's own server launches it, with these settings."""
    reloads: bool = False
    """The test will load other weights into it, without verl."""
    stock: bool = False
    prepare: Call[object] | None = None
    """Made in the engine's process before vLLM starts."""
    variables: dict[str, str] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    from_profile: frozenset[str] = frozenset()
    """The arguments that the profile chose rather than the test, `model` among them."""

    @property
    def stages(self) -> int:
        return int(self.overrides.get("pipeline_parallel_size", 1))

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.data_parallel * self.stages

    @property
    def is_plain(self) -> bool:
        """Each module is called by Python, on the tokens of the requests and no others."""
        eager = self.overrides.get("enforce_eager", self.mode == "eager")
        is_whole = self.data_parallel == self.stages == 1
        return eager and is_whole and not self.overrides.get("speculative_config")

    @property
    def environment(self) -> dict[str, str]:
        """For what vLLM has no argument for."""
        variables = {RELOADS_VARIABLE: "1"} if self.reloads else {}
        if self.model_runner:
            variables["VLLM_USE_V2_MODEL_RUNNER"] = str(int(self.model_runner == "v2"))
        return self.variables | variables

    @property
    def asked(self) -> dict[str, Any]:
        """The arguments that vLLM must keep. It splits a dense model's replicas into engines."""
        chosen = {"dtype": self.dtype, **self.overrides}
        # A profile's settings for graphs and for the compiler hold where a test uses those.
        unused = {"eager": ("cudagraph", "compilation"), "compile": ("cudagraph",)}
        for name in self.from_profile & chosen.keys():
            if any(word in name for word in unused.get(self.mode, ())):
                del chosen[name]
            elif self.mode == "compile" and isinstance(chosen[name], dict):
                chosen[name] = {k: v for k, v in chosen[name].items() if "cudagraph" not in k}
        return {name: value for name, value in chosen.items() if "data_parallel" not in name}

    def arguments(self, for_device: dict[str, Any]) -> dict[str, Any]:
        """For vLLM's `EngineArgs`, or as flags for `vllm serve`."""
        arguments: dict[str, Any] = {
            "model": self.model,
            "dtype": self.dtype,
            "tensor_parallel_size": self.tensor_parallel,
            "data_parallel_size": self.data_parallel,
            "max_model_len": self.context,
            "max_num_batched_tokens": SHORTEST_CONTEXT,
            "max_num_seqs": 2 * max(CAPTURE_SIZES),
            "kv_cache_memory_bytes": self.kv_cache_mb << 20,
            # The cache has its own size; this is only how much of a card must be free at start.
            "gpu_memory_utilization": 0.2,
            "enable_prefix_caching": True,
            "enforce_eager": self.mode == "eager",
        }
        if self.mode != "eager":
            arguments["compilation_config"] = {"cudagraph_mode": _GRAPH_MODES[self.mode]}
        if self.mode not in ("eager", "compile"):
            arguments["compilation_config"]["cudagraph_capture_sizes"] = list(CAPTURE_SIZES)
        for name, value in (*for_device.items(), *self.overrides.items()):
            if isinstance(value, dict) and isinstance(ours := arguments.get(name), dict):
                # None asks for vLLM's default, but vLLM's own checks may refuse it as a value.
                merged = (ours | value).items()
                value = {key: each for key, each in merged if each is not None or key not in ours}
            arguments[name] = value
        # Without chunks, vLLM needs room for a whole prompt in one step.
        if arguments.get("enable_chunked_prefill") is False:
            arguments["max_num_batched_tokens"] = self.overrides.get(
                "max_num_batched_tokens", max(arguments["max_model_len"], SHORTEST_CONTEXT)
            )
        return arguments


@dataclass(frozen=True)
class Settled:
    """What vLLM made of the arguments on one rank."""

    changed: dict[str, str]
    """By argument, its value now. One inside a table is named as `table.key`."""
    by_platform: set[str]
    """Those of `changed` that the platform overrules whenever they are asked for."""
    unseen: list[str]
    """Arguments that have no place in a worker's configuration."""
    compiles: bool
    graph_mode: str


@dataclass(frozen=True)
class ServerStartup:
    pid: int
    seconds: float
    model_runner: str | None
    settled: list[Settled]


@dataclass
class Activity:
    """What one rank has done since it was last asked to forget."""

    steps: int = 0
    batch_sizes: set[int] = field(default_factory=set)
    """Tokens a step."""
    dummy_batches: int = 0
    replays: int = 0
    dummy_replays: int = 0
    full_graph_passes: int = 0
    """Steps and dummy batches that were a single replay."""
    piecewise_passes: int = 0
    """Those that were several replays, with attention run between them."""
    accepted_drafts: int = 0
    """Tokens that a drafter proposed and the model kept."""
    eager_layers: int = 0
    """Decoder layers run by the interpreter. None are, once the model is compiled."""


@dataclass(frozen=True)
class Startup:
    """What one rank did as it started."""

    pid: int
    graphs_traced: int
    graph_mode: str
    """As vLLM settled it, which may be lower than was asked for."""
    capture_bytes: int
    breakable_graphs: bool = False
    """vLLM captures this model without compiling it, and interprets what no graph fits."""
    model_runner: Runner = "v1"
    share_of_experts: float = 1.0
    """Of a layer's experts, how many this rank holds."""
    has_drafter: bool = False
    """It speculates with a model, such as an MTP layer."""
    kv_cache_bytes: int = 0
    memory_budget: int | None = None
    """If it sized its own cache: the bytes that its device may now have in use."""


@dataclass
class Sent:
    """What verl's sender was seen to do."""

    transport: Transport | None = None
    buckets: int = 0
    left_behind: list[str] = field(default_factory=list)
    """Shared-memory segments that outlived the sync."""
    seconds: float = 0.0
    adapter: bool = False
    """What was sent is a LoRA adapter, which only requests through verl's server use."""
