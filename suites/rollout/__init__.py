"""Generated RL traffic against a live engine, judged by rules that share no code with vLLM."""
