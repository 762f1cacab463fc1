"""The regular expressions in `data/forms.toml`."""

import re
from pathlib import Path

from vhil.core.toml import read_toml

_FORMS = read_toml(Path(__file__).parent / "data" / "forms.toml")


def form(*names: str, after: str = "") -> re.Pattern[str]:
    """Matches any entry of the lists with these names."""
    entries = "|".join(entry for name in names for entry in _FORMS[name])
    whole = re.sub(r"@([a-z]+)", lambda part: _FORMS["parts"][part[1]], entries)
    return re.compile(f"{after}(?:{whole})")
