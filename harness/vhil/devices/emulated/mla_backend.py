"""vLLM's Triton MLA backend, with a prefill that needs no FlashAttention."""

from itertools import pairwise
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vhil.core.attach import hook
from vhil.devices.emulated.mla import attend

_MLA = "vllm.v1.attention.backends.mla"
_Backend: Any = hook(f"{_MLA}.triton_mla:TritonMLABackend")
_Builder: Any = hook(f"{_MLA}.triton_mla:TritonMLAMetadataBuilder")
_Prefill: Any = hook(f"{_MLA}.prefill.base:MLAPrefillBackend")
_prefills: Any = hook(f"{_MLA}.prefill.registry:MLAPrefillBackendEnum")


class _Unpinned(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


class EmulatedMLABuilder(_Builder):
    def build(self, *args: Any, **kwargs: Any) -> Any:
        # Only a driver can pin memory.
        with _Unpinned():
            return super().build(*args, **kwargs)


class EmulatedMLABackend(_Backend):
    @staticmethod
    def get_builder_cls() -> Any:
        return EmulatedMLABuilder


@hook(f"{_MLA}.prefill.registry:register_mla_prefill_backend")(_prefills.FLASH_ATTN)
class EmulatedPrefill(_Prefill):
    @staticmethod
    def get_name() -> str:
        return "EMULATED"

    def run_prefill_new_tokens(
        self, q: Any, k: Any, v: Any, return_softmax_lse: bool, **_: Any
    ) -> Any:
        output, lse = self._attend(q, k, v, self._prefill_metadata.query_start_loc, causal=True)
        return (output, lse) if return_softmax_lse else output

    def run_prefill_context_chunk(self, chunk_idx: int, q: Any, k: Any, v: Any) -> Any:
        key_starts = self._prefill_metadata.chunked_context.cu_seq_lens[chunk_idx]
        return self._attend(q, k, v, key_starts, causal=False)

    def _attend(self, q: Any, k: Any, v: Any, key_starts: Any, causal: bool) -> tuple[Any, Any]:
        output, lse = q.new_zeros(*q.shape[:2], v.shape[2]), torch.zeros(q.shape[1], len(q))
        query_starts = self._prefill_metadata.query_start_loc
        spans = ([slice(*p) for p in pairwise(s.tolist())] for s in (query_starts, key_starts))
        for rows, keys in zip(*spans, strict=True):
            output[rows], lse[:, rows] = attend(q[rows], k[keys], v[keys], self.scale, causal)
        return output, lse
