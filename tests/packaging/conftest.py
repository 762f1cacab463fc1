collect_ignore = ["released"]
