"""How an MoE layer chooses its experts."""
