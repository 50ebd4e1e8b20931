"""MkDocs hooks that generate the home page from README.md, and the API reference."""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path
from typing import NamedTuple

from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File

import lyapjax as lj
from lyapjax.results.display import Displayable

REPOSITORY_ROOT = Path(__file__).parents[2]
REPOSITORY_LINK_PATTERN = re.compile(r"(?<=\]\()\.\./([\w./-]+)")
"""Matches a link to a file outside docs/. Each such file is copied into the site."""
REMOTE_RESOURCE_PATTERN = re.compile(
    r"""(\bsrc=|<link\b[^>]*\bhref=|url\(|@import )["']?(https?:)?//"""
)
INTERNAL_MEMBERS = (
    "check_targets has_matching_axes network partial_sum_error progress reason_code status_code "
    "verdict_code without_axes"
).split()
"""Not public API. These have no leading underscore only because other modules use them."""


class ApiPage(NamedTuple):
    title: str
    module_name: str
    names: list[str]


def on_files(files, config):
    readme = (REPOSITORY_ROOT / "README.md").read_text(encoding="utf-8")
    home = re.sub(r"\]\((?!#|\w+:)", "](../", readme).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=home))
    pages = files.documentation_pages()
    links = {
        link for page in pages for link in REPOSITORY_LINK_PATTERN.findall(page.content_string)
    }
    for link in links:
        source_path = REPOSITORY_ROOT / link
        if source_path.is_file():  # Otherwise MkDocs reports a broken link.
            files.append(File.generated(config, f"source/{link}", abs_src_path=str(source_path)))
    for slug, (title, module_name, names) in collect_api_pages().items():
        directives = (format_directive(module_name, name) for name in names)
        introduction = f"These names are in `{abbreviate_module(module_name)}`."
        text = "\n\n".join([f"# {title}", introduction, *directives])
        files.append(File.generated(config, f"api/{slug}.md", content=text))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "api.md":
        for title, module_name, names in collect_api_pages().values():
            links = " · ".join(f"[`{name}`][{module_name}.{name}]" for name in names)
            markdown += f"\n\n## {title}: `{abbreviate_module(module_name)}`\n\n{links}"
    return REPOSITORY_LINK_PATTERN.sub(r"source/\1", markdown)


def on_post_build(config):
    for path in Path(config.site_dir).rglob("*"):
        if path.suffix in (".html", ".css") and REMOTE_RESOURCE_PATTERN.search(
            path.read_text(encoding="utf-8")
        ):
            get_plugin_logger(__name__).warning(f"{path.name} loads a resource from another host.")


def collect_api_pages():
    """Return each `ApiPage` by its file name. Together they cover every public `__all__`."""
    top_level_names = {"systems": [], "functions": [], "results": []}
    for name in lj.__all__:
        if not inspect.ismodule(value := getattr(lj, name)):
            is_system = value.__module__.startswith("lyapjax.dynamics")
            slug = "systems" if is_system else "results" if inspect.isclass(value) else "functions"
            top_level_names[slug].append(name)
    pages = {
        slug: ApiPage(slug.title(), "lyapjax", names) for slug, names in top_level_names.items()
    }
    for name in lj.__all__:
        if inspect.ismodule(module := getattr(lj, name)):
            slug = "catalogue" if module is lj.systems else name
            pages[slug] = ApiPage(slug.title(), module.__name__, module.__all__)
    return pages


def format_directive(module_name, name):
    """Return the mkdocstrings directive that documents `name`."""
    value, options = getattr(importlib.import_module(module_name), name), {}
    if inspect.isclass(value):
        hidden = ["_.*", *INTERNAL_MEMBERS]
        if issubclass(value, lj.System):
            hidden += list_hidden_members(value)
        options = {"filters": [f"!^({'|'.join(hidden)})$"]}
        if issubclass(value, Displayable | enum.Enum):  # Users never construct these.
            options |= {"merge_init_into_class": False, "separate_signature": False}
            options |= {"show_if_no_docstring": True}
            options |= {"show_attribute_values": issubclass(value, enum.Enum)}
    elif isinstance(value, dict):
        options = {"show_attribute_values": False}
    return f"::: {module_name}.{name}\n    options: {options}"


def list_hidden_members(system_class):
    """Return the fields, which the class docstring describes, and the engine-only members."""
    if system_class is lj.System:
        return [field.name for field in dataclasses.fields(system_class)]
    bases = [
        base for base in system_class.__mro__ if base.__module__.startswith("lyapjax.dynamics")
    ]
    names = {name for base in bases for name in [*vars(base), *inspect.get_annotations(base)]}
    return sorted(names - {"replace"})


def abbreviate_module(module_name):
    return module_name.replace("lyapjax", "lj")
