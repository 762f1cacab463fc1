"""Whether what verl and vllm-ascend use of vLLM is there."""
