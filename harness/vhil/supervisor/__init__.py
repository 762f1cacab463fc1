"""The supervisor's side of a test: leases, children, engines and models. It needs no pytest."""

from vhil.supervisor.children import Supervisor

__all__ = ["Supervisor"]
