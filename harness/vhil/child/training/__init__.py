"""A stock `verl.trainer.main_ppo` run: its launch, what it leaves, and the verdict on that."""
