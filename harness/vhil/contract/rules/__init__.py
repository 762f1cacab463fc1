"""One module for each way of using the provider. A rule has `check(survey, module)`."""
