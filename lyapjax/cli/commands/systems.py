"""`lyapjax systems`: list the catalogue, or describe some of its systems."""

from __future__ import annotations

import argparse
import textwrap

import lyapjax as lj

_LINE_WIDTH = 100


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("systems", help="list the catalogue and its parameters")
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="show this system's equations, initial state and reference exponents",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    names = arguments.names
    print("\n\n".join(map(_format_system, names)) if names else _format_catalogue())


def _format_catalogue() -> str:
    from lyapjax.systems.description import Description

    name_width, lines = max(map(len, lj.systems.CATALOGUE)), []
    for heading, factories in lj.systems.GROUPS.items():
        lines.append(heading)
        for description in map(Description.from_factory, factories):
            lines += _wrap_text(f"  {description.name:<{name_width}}  ", description.summary)
            lines += _wrap_text(" " * (name_width + 6), " ".join(description.defaults))
        lines.append("")
    return "\n".join([*lines, "For equations and known exponents: lyapjax systems NAME"])


def _format_system(name: str) -> str:
    from lyapjax.core.validation import check_choice
    from lyapjax.systems.description import Description

    check_choice("system", name, lj.systems.CATALOGUE)
    description = Description.from_factory(lj.systems.CATALOGUE[name])
    reference = lj.systems.REFERENCES[name]
    rows = {
        "type": description.type_name,
        "equations": ". ".join(description.details),
        "defaults": " ".join(description.defaults),
        "x0": description.initial_state,
        "exponents": ", ".join(reference.formatted()),
        "origin": reference.origin,
    }
    lines = [line for label, text in rows.items() for line in _wrap_text(f"  {label:<11}", text)]
    return "\n".join([f"{name}: {description.summary}", *lines])


def _wrap_text(prefix: str, text: str) -> list[str]:
    indent = " " * len(prefix)
    return textwrap.wrap(text, _LINE_WIDTH, initial_indent=prefix, subsequent_indent=indent)
