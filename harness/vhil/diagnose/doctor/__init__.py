"""Whether this machine is fit to test on."""

from vhil.diagnose.doctor.quick import quick_checks

__all__ = ["quick_checks"]
