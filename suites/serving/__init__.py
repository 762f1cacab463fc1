"""`vllm serve`, through its OpenAI API."""
