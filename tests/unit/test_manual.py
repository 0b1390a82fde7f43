"""The manual names only what exists. tests/cluster tries its manifests, and tests/engines its loop."""

import ast
import builtins
import inspect
import re
from importlib.util import find_spec
from itertools import pairwise
from typing import Unpack, get_args, get_origin

import pytest
import typer

import enginefleet
from enginefleet.api import crd
from enginefleet.cli import app
from tests.support.manual import PAGES, README, ROOT, blocks, spans, tokens

READERS_OWN = (
    "prompts messages other_messages tools token token_ids url step model peft_model dataset reward train "
    "parse run rows array a b c prompt_ids reply_ids logger client openai GRPOConfig GRPOTrainer "
    "SGLangClient VLLMClient"
)
"""What the snippets leave to their reader, or to other packages."""
INSTANCES = {
    "fleet": enginefleet.Fleet("http://127.0.0.1:1", token=""),
    "conversation": enginefleet.Conversation,
    "pending": enginefleet.PendingPublish,
}
SCHEMAS = [crd.schema(resource) for resource in crd.RESOURCES]


def command_lines(page, program):
    """The words after each call of the program, without the brackets of a synopsis."""
    scripts = [*spans(page), *blocks(page, "sh"), *blocks(page, "")]
    scripts += [each.content for each in tokens(page) if each.type == "code_block"]
    call = re.compile(rf"(?:^|\$ |\$\(|\| |kubectl ){program} ([^|)#\n]+)", re.MULTILINE)
    return [re.sub(r"[][]", " ", line).split() for each in scripts for line in call.findall(each)]


def enginefleet_faults(page):
    for words in command_lines(page, "enginefleet"):
        command, rest, options = typer.main.get_command(app), iter(words), []
        for word in rest:
            if word.startswith("-") and word != "-":
                options.append(word.partition("=")[0])
                if word == "-n":  # It may stand before the subcommand.
                    next(rest)
            elif hasattr(command, "commands") and not (command := command.commands.get(word)):
                yield word
                break
        else:
            known = {name for parameter in command.params for name in parameter.opts}
            yield from (option for option in options if option not in known)


def make_faults(page):
    makefile = (ROOT / "Makefile").read_text()
    targets = re.findall(r"^([\w%-]+):", makefile, re.MULTILINE)
    for words in command_lines(page, "make"):
        if not re.fullmatch("|".join(targets).replace("%", ".+"), words[0]):
            yield words[0]
        for name, value in re.findall(r" (\w+)=(\S+)", " ".join(words)):
            if f"$({name}" not in makefile:
                yield name
            elif name == "NAME" and value != "…" and not find_spec(f"benchmarks.{value.replace('-', '_')}"):
                yield value
    for words in command_lines(page, "python -m"):
        if not find_spec(words[0]):
            yield words[0]


def keywords_of(function):
    if hasattr(function, "model_fields"):
        return function.model_fields
    parameters = inspect.signature(function).parameters.values()
    unpacked = (get_args(each.annotation)[0] for each in parameters if get_origin(each.annotation) is Unpack)
    return {each.name for each in parameters}.union(*(options.__annotations__ for options in unpacked))


def python_faults(page):
    calls = [span for span in spans(page) if re.match(r"(fleet|Fleet)\.\w+\(|(Fleet|Retry)\(", span)]
    for source in [*blocks(page, "python"), *calls]:
        compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        nodes = list(ast.walk(ast.parse(source)))
        ours = {name: getattr(enginefleet, name) for name in enginefleet.__all__}
        ours |= INSTANCES | {"enginefleet": enginefleet}
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                exec(ast.unparse(node), ours)
        known = {*ours, *READERS_OWN.split(), *vars(builtins)}
        known |= {node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
        known |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        known |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        for node in nodes:
            match node:
                case ast.Name(name) if name not in known:
                    yield name
                case ast.Attribute(owner, name) if (found := meant(owner, ours)) and name not in dir(found):
                    yield name
                case ast.Call(callee, _, keywords) if found := meant(callee, ours):
                    yield from (each.arg for each in keywords if each.arg not in keywords_of(found))


def meant(node, ours):
    """The object of ours that an expression names, if any."""
    if isinstance(node, ast.Attribute):
        return (owner := meant(node.value, ours)) and getattr(owner, node.attr, None)
    return ours.get(getattr(node, "id", None))


def field_faults(page):
    def has(schema, path):
        schema = schema.get("items", schema)
        if not path or schema.get("x-kubernetes-preserve-unknown-fields"):
            return True
        return path[0] in schema.get("properties", ()) and has(schema["properties"][path[0]], path[1:])

    roots = [root for schema in SCHEMAS for root in (schema, schema["properties"]["spec"])]
    for span in spans(page):
        if field := re.match(r"[a-z]+(\.[A-Za-z]+)+(?=$|:)", span):
            path = field[0].split(".")
            if any(has(root, path[:1]) for root in roots if path[0] != "fleet") and not any(
                has(root, path) for root in roots
            ):
                yield field[0]


def links(page):
    targets = (each.attrGet("href") or each.attrGet("src") for each in tokens(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    titles = (title.content for opening, title in pairwise(tokens(page)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def link_faults(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def faults(page):
    checks = enginefleet_faults, make_faults, python_faults, field_faults, link_faults
    return [fault for check in checks for fault in check(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_what_exists(page):
    assert faults(page) == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {ROOT / link.partition("#")[0] for link in links(README)} == {README}


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("`kubectl enginefleet -n rl rollout pause policy`", "pause"),
        ("    enginefleet import trinity FILE | enginefleet plan - [--sizes S]", "--sizes"),
        ('```sh\neval "$(enginefleet local up --empty)"\n```', "--empty"),
        ("`make tests`", "tests"),
        ("```sh\nmake demo KEPT=1  # a remark\n```", "KEPT"),
        ("`make bench NAME=nothing`", "nothing"),
        ("`python -m tests.nothing`", "tests.nothing"),
        ("```python\nfleet.generate(prompts, max_new_tokens=8)\n```", "max_new_tokens"),
        ("```python\nawait AsyncFleet.from_cluster('a', ns='b')\n```", "ns"),
        ("```python\nenginefleet.padded(rows)\n```", "padded"),
        ("```python\nSample.of(a, b)\n```", "Sample"),
        ("`fleet.push(model)`", "push"),
        ("`spec.gateway.maxRunning`", "spec.gateway.maxRunning"),
        ("`sync.mode: delta`", "sync.mode"),
        ("[a](other.md)", "other.md"),
        ("# It's `here`\n[a](#its-here), [b](page.md#there)", "page.md#there"),
    ],
)
def test_each_kind_of_fault_is_found(tmp_path, text, fault):
    (page := tmp_path / "page.md").write_text(text)
    assert faults(page) == [fault]
