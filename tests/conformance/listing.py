"""Rewrites the table of operators in docs/operators.md from the registry: python -m tests.conformance.listing"""

import re
from pathlib import Path

import onnx

from benchmarks.tables import table
from cudaep.ops.registry import NEWEST_OPSET, OPERATORS, OWN_DOMAIN

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARKED = re.compile(r"(?<=<!-- begin operators -->\n).*?(?=<!-- end operators -->)", re.DOTALL)


def listing():
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain and s.since_version <= NEWEST_OPSET]
    standard, own = {s.name for s in schemas}, {name for domain, name in OPERATORS if not domain} | {"Constant"}
    defined = {s.name for s in schemas if s.has_function or s.has_context_dependent_function} - own
    groups = {"default domain": own & standard, "default domain, by ONNX's definitions": defined}
    groups["ONNX Runtime's, in the default domain"] = own - standard
    for other in sorted({domain for domain, _ in OPERATORS} - {"", OWN_DOMAIN}):
        groups[other] = {name for domain, name in OPERATORS if domain == other}
    groups["default domain, **not supported**"] = standard - own - defined
    return table(
        {"group": title, "operators": ", ".join(f"`{n}`" for n in sorted(names))} for title, names in groups.items()
    )


if __name__ == "__main__":
    PAGE.write_text(MARKED.sub(listing(), PAGE.read_text("utf-8")), "utf-8")
