"""Makes what a shrunk vision model lacks, and looks into a worker."""

import shutil
from pathlib import Path
from typing import Any

import transformers

from vhil.workload import model_of

# In the order in which a shrunk model numbers them.
_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_end|>", "<|vision_start|>"]


def with_qwen_processor(folder: Path, model: Path) -> None:
    shutil.copytree(model, folder, dirs_exist_ok=True)
    vision = transformers.AutoConfig.from_pretrained(model).vision_config
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(_TOKENS, special_tokens=True)
    patches = {
        "patch_size": vision.patch_size,
        "merge_size": vision.spatial_merge_size,
        "temporal_patch_size": vision.temporal_patch_size,
        # vLLM starts by encoding the largest image that these allow.
        "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
    }
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=transformers.Qwen3VLVideoProcessor(**patches),
        tokenizer=tokenizer,
    ).save_pretrained(folder)


def rope_table_lengths(worker: Any) -> list[int]:
    modules = model_of(worker).modules()
    return [len(each.cos_sin_cache) for each in modules if hasattr(each, "cos_sin_cache")]
