"""The manual's links lead somewhere, and its reference names all that the product has."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from typing import get_args

import pytest
import typer
from pydantic import BaseModel

from fedtide.cli import app
from fedtide.experiment.schema import Experiment
from fedtide.experiment.task import BUILT_IN
from fedtide_server.ledger.record import RoundRecord
from fedtide_strategies.recipes import RECIPES

ROOT = Path(__file__).parent.parent
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
CODE_FOLDERS = ("fedtide", "client", "server", "strategies", "proto", "examples", "deploy", "benchmarks")
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", prose(page))


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, base):
    path, _, anchor = link.partition("#")
    target = base.parent / path if path else base
    return target.exists() and (not anchor or anchor in anchors(target))


def section(page, heading):
    """The text of a reference page from this heading to the next one of any level."""
    text = prose(ROOT / "docs/reference" / page)
    [body] = re.findall(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", text, re.DOTALL | re.MULTILINE)
    return body


def in_code_font(text):
    return set(re.findall(r"`([^`]+)`", text))


def rows(text):
    """The cells of each table row that begins with a name in code font."""
    return [re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines() if line.startswith("| `")]


def first_column(text):
    return {name for first, *_ in rows(text) for name in in_code_font(first)}


def experiment_tables():
    """The keys of the experiment file, by the heading of their section in the reference."""
    tables = {"Top level": set()}
    for key, field in Experiment.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        if table := next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None):
            tables[f"`[{key}]`"] = set(table.model_fields)
        else:
            tables["Top level"].add(key)
    return tables


def options_by_command(command, words="fedtide"):
    if subcommands := getattr(command, "commands", None):
        found = (options_by_command(sub, f"{words} {name}") for name, sub in subcommands.items())
        return {name: options for commands in found for name, options in commands.items()}
    names = (name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts))
    return {words: {name for name in names if name.startswith("--")}}


def options_in(text):
    return set(re.findall(r"--[a-z][a-z-]*", text))


TABLES = experiment_tables()
COMMANDS = options_by_command(typer.main.get_command(app))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    local = [link for link in links(page) if not link.startswith(("http://", "https://"))]
    assert [link for link in local if not leads_somewhere(link, page)] == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert {name_of(page) for page in MANUAL} <= listed


def test_every_page_that_the_code_names_exists():
    files = (path for folder in CODE_FOLDERS for path in (ROOT / folder).rglob("*"))
    named = {
        (name_of(path), link.decode())
        for path in files
        if path.is_file() and not {"__pycache__", "runs"} & set(path.relative_to(ROOT).parts)
        for link in re.findall(rb"docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_bytes())
    }
    assert named
    assert sorted(pair for pair in named if not leads_somewhere(pair[1], ROOT / "README.md")) == []


@pytest.mark.parametrize("heading", TABLES)
def test_the_reference_has_every_key_under_its_own_table(heading):
    text = section("experiment.md", heading)
    assert TABLES[heading] - in_code_font(text) == set()


def test_the_reference_has_every_strategy_with_its_keys():
    documented, keys = {}, set()
    for name, cell, *_ in rows(section("experiment.md", "Methods"))[1:]:
        keys = keys if cell.strip() == "The same" else in_code_font(cell)
        documented[name.strip(" `")] = keys
    assert documented == {name: set(inspect.signature(make).parameters) for name, make in RECIPES.items()}


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_reference_has_every_built_in_task_with_its_options(name):
    make_task = importlib.import_module(f"fedtide.tasks.{BUILT_IN[name]}").make_task
    options = set(inspect.signature(make_task).parameters) - {"clients", "seed"}
    if name == "table":
        assert options == first_column(section("experiment.md", "The `table` task"))
    else:
        assert {name, *options} <= first_column(section("experiment.md", "The image tasks"))


def test_the_reference_has_every_command_with_its_options():
    documented = {
        re.match(r"[a-z ]+", usage.strip(" `"))[0].strip(): options_in(options)
        for usage, _, options in rows(section("commands.md", "Commands"))
    }
    assert documented == COMMANDS


def test_the_reference_has_every_field_of_the_ledger():
    fields = {field.name for field in dataclasses.fields(RoundRecord)}
    assert first_column(section("run-directory.md", "The ledger")) == fields


def test_the_examples_use_only_commands_and_options_that_exist():
    blocks = "\n".join(block for page in PAGES for block in CODE_BLOCK.findall(page.read_text("utf-8")))
    lines = re.findall(r"^fedtide [a-z]+ [^#\n]*", blocks.replace("\\\n", ""), re.MULTILINE)
    assert lines
    for line in lines:
        known = [options for command, options in COMMANDS.items() if line.startswith(f"{command} ")]
        assert known, line
        assert options_in(line) <= known[0], line
