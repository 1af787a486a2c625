"""Generate docs/api.md from the docstrings. With --check, fail if the page is stale instead of writing it.

Either way, a public object or field without documentation is an error. The source is parsed, not imported.
"""

import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

from fedward.defences import DEFENCES, PEER_DEFENCES

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
HEADER = """# API reference

`scripts/api.py` generates this page from the docstrings; run `make api` after changing one.
The [glossary](glossary.md) maps Fedward's terms to the field's.
"""

# The registered name of each built-in defence, by the path of its class.
_DEFENCE_NAMES = {
    entry.target.replace(":", "."): name for name, entry in (*DEFENCES.entries.items(), *PEER_DEFENCES.entries.items())
}
# A module stands for the names in its `__all__`.
SECTIONS = {
    "Guards and their records": [
        "fedward",
        "fedward.guard.convergence.contraction_factor",
        "fedward.guard.states.digest",
    ],
    "What a defence receives": [
        "fedward.inference.runner.ModelRunner",
        "fedward.inference.runner.ModelReplica",
        "fedward.inference.inputs.Inputs",
        "fedward.inference.layout.Layout",
    ],
    "Built-in defences": list(_DEFENCE_NAMES),
    "Integrations and networked peers": [
        *(f"fedward.integrations.{p.parent.name}" for p in sorted(ROOT.glob("src/fedward/integrations/*/__init__.py"))),
        "fedward.network",
        "fedward.network.founding.write_group",
    ],
    "Scans and reports": ["fedward.scan", "fedward.report"],
    "Experiments": [
        "fedward.lab.experiment_file.read_experiment",
        "fedward.lab.study.run_experiment",
        "fedward.lab.study.run_study",
        "fedward.lab.models.cnn.cnn",
    ],
    "Attack and trigger plug-ins": [
        "fedward.lab.attacks.base.Attack",
        "fedward.lab.attacks.base.Job",
        "fedward.lab.triggers.base.Trigger",
        "fedward.lab.triggers.base.TriggerContext",
    ],
    "Datasets": [
        "fedward.data.load.load_dataset",
        "fedward.data.dataset.Dataset",
        "fedward.data.dataset.Examples",
        *(f"fedward.data.kinds.{name}" for name in ("TableDataset", "TextDataset", "PairedDataset", "Corpus")),
        "fedward.data.vocabulary.Vocabulary",
    ],
}


class Reference:
    """Renders the objects of `sections` as Markdown, and collects the paths of those that lack documentation."""

    def __init__(self, source_directory: Path, package: str, sections: dict[str, list[str]]) -> None:
        modules = griffe.load(
            package, search_paths=[source_directory], docstring_parser="google", allow_inspection=False
        ).modules_collection
        self.sections = {
            title: dict(item for path in paths for item in _expand_exports(path, modules[path]))
            for title, paths in sections.items()
        }
        self.listed = {item.path for objects in self.sections.values() for item in objects.values()}
        self.undocumented: list[str] = []

    def render(self) -> str:
        blocks = []
        for title, objects in self.sections.items():
            blocks.append(f"## {title}")
            blocks.append(" · ".join(f"[`{o.name}`](#{o.name.lower()})" for o in objects.values()))
            for path, item in objects.items():
                module = "fedward.defences" if path in _DEFENCE_NAMES else path.rpartition(".")[0]
                usage = f'defence="{_DEFENCE_NAMES[path]}"' if path in _DEFENCE_NAMES else _format_signature(item)
                code = textwrap.fill(usage, 110, subsequent_indent="    ")
                blocks += [f"### {item.name}", f"```text\nfrom {module} import {item.name}\n{code}".rstrip() + "\n```"]
                blocks += self._render_docstring(item)
                if item.is_class:
                    blocks += self._render_members(item)
        return "\n\n".join(blocks) + "\n"

    def _render_docstring(self, item: griffe.Object) -> Iterator[str]:
        if not item.docstring:
            self.undocumented.append(item.path)
            return
        for section in item.docstring.parse(warnings=False, returns_multiple_items=False):
            if section.kind == "text":
                yield section.value
            elif section.kind == "admonition":
                yield f"{section.title}: {section.value.description}"
            elif section.kind == "parameters" and "dataclass" not in item.labels:  # its fields have their own table
                yield _format_table(
                    ["Argument", "Description"], [[f"`{p.name}`", p.description] for p in section.value]
                )
            elif section.kind in ("returns", "yields", "raises"):
                for entry in section.value:
                    exception = f" `{entry.annotation}`" if section.kind == "raises" else ""
                    yield f"{section.kind.value.capitalize()}{exception}: {entry.description}"

    def _render_members(self, cls: griffe.Class) -> Iterator[str]:
        # The members of a base class that has its own entry are not repeated, even where they are overridden.
        listed_bases = [base for base in cls.mro() if base.path in self.listed]
        inherited = {"model_config", *(name for base in listed_bases for name in base.all_members)}
        members = {
            name: member
            for owner in (*reversed(cls.mro()), cls)
            for name, member in owner.members.items()
            if not (name.startswith("_") or name in inherited or member.is_alias or _is_validator(member))
        }
        if cls.path in _DEFENCE_NAMES:  # only its settings, without class variables
            members = {name: member for name, member in members.items() if "instance-attribute" in member.labels}
        if listed_bases:
            yield f"Extends [`{listed_bases[0].name}`](#{listed_bases[0].name.lower()})."
        if rows := [self._describe_attribute(cls, member) for member in members.values() if member.is_attribute]:
            yield _format_table(["Attribute", "Type", "Default", "Description"], rows)
        for method in (member for member in members.values() if member.is_function):
            yield f"**`{cls.name}.{_format_signature(method)}`**"
            yield from self._render_docstring(method)

    def _describe_attribute(self, cls: griffe.Class, attribute: griffe.Attribute) -> list[str]:
        descriptions = [
            entry.description
            for kind in ("attributes", "parameters")  # an attribute may only store the constructor's argument
            for owner in (cls, *cls.mro())
            for section in (owner.docstring.parse(warnings=False) if owner.docstring else ())
            if section.kind == kind
            for entry in section.value
            if entry.name == attribute.name
        ]
        description = (
            attribute.docstring.value if attribute.docstring else next(iter(descriptions), _get_comment(attribute))
        )
        if not description:
            self.undocumented.append(f"{cls.path}.{attribute.name}")
        code = [f"`{text}`" if text else "" for text in (attribute.name, attribute.annotation, _get_default(attribute))]
        return [*code, description]


def _expand_exports(path: str, item: griffe.Object) -> list[tuple[str, griffe.Object]]:
    members = {f"{path}.{name}": item[str(name)] for name in item.exports} if item.is_module else {path: item}
    targets = {name: member.final_target if member.is_alias else member for name, member in members.items()}
    return [(name, target) for name, target in targets.items() if not target.is_attribute]


def _get_comment(attribute: griffe.Attribute) -> str:
    """Return the comment at the end of an attribute's line, or on the line above, as a sentence."""
    previous_line, line = attribute.module.lines[attribute.lineno - 2 : attribute.lineno]
    match = re.search(r"  # (?!type:|noqa)(.+)", line) or re.match(r" *# (.+)", previous_line)
    if match is None:
        return ""
    return re.sub(r"^[a-z]+(?=[ ,])", lambda word: word[0].capitalize(), match[1]).rstrip(".") + "."


def _format_value(value: griffe.Expr | str, scope: griffe.Object) -> str:
    """Return the source of `value`; for the name of a constant, that constant's literal."""
    if isinstance(value, griffe.ExprName) and value.canonical_path.startswith(scope.package.name):
        literal = getattr(scope.modules_collection[value.canonical_path], "value", None)
        return literal if isinstance(literal, str) else str(value)
    return str(value)


def _is_validator(member: griffe.Object) -> bool:
    return any("validator" in str(decorator.value) for decorator in getattr(member, "decorators", ()))


def _get_default(attribute: griffe.Attribute) -> str:
    """Return a declared default, looking inside pydantic's `Field` and the dataclasses' `field`."""
    value = attribute.value
    if attribute.parent.members.get("__init__") and "dataclass" not in attribute.parent.labels:
        return ""  # assigned in the constructor
    if isinstance(value, griffe.ExprCall) and str(value.function).lower() == "field":
        keywords = {argument.name: argument.value for argument in value.arguments if hasattr(argument, "name")}
        return f"{keywords['default_factory']}()" if "default_factory" in keywords else str(keywords.get("default", ""))
    return "" if value is None else _format_value(value, attribute)


def _format_signature(item: griffe.Object) -> str:
    """Return a call with its defaults. A dataclass's fields are in its table instead."""
    if item.is_class and ("dataclass" in item.labels or "__init__" not in item.members):
        return ""
    words = []
    for parameter in item.parameters:
        if parameter.kind == griffe.ParameterKind.keyword_only and not any(word[0] == "*" for word in words):
            words.append("*")
        prefix = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}.get(parameter.kind)
        if parameter.name not in ("self", "cls"):
            default = "" if prefix or parameter.default is None else f"={_format_value(parameter.default, item)}"
            words.append(f"{prefix or ''}{parameter.name}{default}")
    returns = f" -> {item.returns}".replace("'", "") if item.is_function and item.returns else ""
    return f"{item.name}({', '.join(words)}){returns}"


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table without the columns that are empty."""
    columns = [(title, "---", *cells) for title, *cells in zip(header, *rows, strict=True) if any(cells)]
    lines = ([re.sub(r"\s+", " ", cell).replace("|", r"\|") for cell in line] for line in zip(*columns, strict=True))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def update_page(reference: Reference, page: Path, *, check: bool) -> list[str]:
    """Write `page`, or with `check` compare it. Return the errors."""
    text = f"{HEADER}\n{reference.render()}"
    errors = [f"{path} has no docstring, `Attributes:` entry or comment" for path in reference.undocumented]
    if not check:
        page.write_text(text, encoding="utf-8")
    elif not page.exists() or page.read_text(encoding="utf-8") != text:
        errors.append(f"{page.name} is stale; run `make api`")
    return errors


if __name__ == "__main__":
    reference = Reference(ROOT / "src", "fedward", SECTIONS)
    sys.exit("\n".join(update_page(reference, PAGE, check="--check" in sys.argv)) or 0)
