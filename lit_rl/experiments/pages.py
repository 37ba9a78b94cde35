"""Writing an HTML page, which holds no script and needs no network."""

import math
from pathlib import Path
from typing import Any

import jinja2

from lit_rl.experiments.groups import text
from lit_rl.utils.files import write_atomically
from lit_rl.utils.notices import short_number


def write_html(path: Path, template: str, **values: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    templates.filters |= {"number": short_number, "text": text, "percent": _percent}
    write_atomically(path, templates.get_template(template).render(values).encode(errors="replace"))


def _percent(share: float) -> str:
    return "-" if math.isnan(share) else f"{share:.0%}"
