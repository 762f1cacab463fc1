"""Other releases of the stack: which there are, their wheels, and an environment for each."""

from vhil.releases.environments import environment, left_out, variables
from vhil.releases.index import between
from vhil.releases.uv import CannotInstall

__all__ = ["CannotInstall", "between", "environment", "left_out", "variables"]
