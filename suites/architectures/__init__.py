"""Any model, compared with the reference module by module."""
