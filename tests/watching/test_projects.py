"""Small projects, one edit each: a changed result is never current, an unused edit never stale."""

import contextlib
import importlib
import itertools
import os
import sys
from unittest import mock

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from batchmill import api

# How a module comes to have a text: its statements, and the expression that gives the text.
# @ is the part's name, and ~ its text, which may lie in the file @.txt or in the variable @.
HOLDERS = [
    ("", "'~'"),
    ("@_A = '~'", "@_A"),
    ("@_A = {'k': []}\n@_A['k'].append('~')", "@_A['k'][0]"),
    ("@_A = ''\nfor @_c in '~':\n    @_A += @_c", "@_A"),
    ("def @_f(x='~'):\n    return x", "@_f()"),
    ("def @_make(x):\n    return lambda: x\n@_f = @_make('~')", "@_f()"),
    ("class @_C:\n    x = '~'", "@_C.x"),
    ("class @_C:\n    def m(self):\n        return '~'\n@_A = @_C()", "@_A.m()"),
    ("class @_B:\n    def m(self):\n        return '~'\nclass @_C(@_B):\n    pass", "@_C().m()"),
    ("@_A = types.SimpleNamespace()\n@_A.x = '~'", "@_A.x"),
    ("@_A = string.Template('~')", "@_A.substitute()"),
    ("@_A = re.compile('~')", "@_A.pattern"),
    ("@_A = functools.partial(str, '~')", "@_A()"),
    ("@_A = numpy.array(['~'])", "str(@_A[0])"),
    ("class @_S(pydantic.BaseModel):\n    '''~'''", "@_S.model_json_schema()['description']"),
    ("class @_S(pydantic.BaseModel):\n    x: str\n@_A = @_S(x='~')", "@_A.model_dump()['x']"),
    ("class @_E(enum.Enum):\n    A = '~'", "@_E.A.value"),
    ("def @_f():\n    '''~'''", "@_f.__doc__"),
    ("@_A = (HERE / '@.txt').read_text()", "@_A"),
    ("@_A = [threading.Lock(), (HERE / '@.txt').read_text()]", "@_A[1]"),
    ("", "(HERE / '@.txt').read_text()"),
    ("def @_f():\n    return (HERE / '@.txt').read_text()\n@_f = functools.cache(@_f)", "@_f()"),
    ("@_A = {}", "@_A.setdefault(1, (HERE / '@.txt').read_text())"),
    ("@_A = os.environ['@']", "@_A"),
    ("", "os.getenv('@')"),
    ("", "os.environ.get(''.join(['@']))"),
]
# How the task gets at the function @ of the module %: at its top, within it, and the call.
IMPORTS = [
    ("import %", "pass", "%.@()"),
    ("import % as @_module", "pass", "@_module.@()"),
    ("from % import @", "pass", "@()"),
    ("from % import @ as @_other", "pass", "@_other()"),
    ("from % import *", "pass", "@()"),
    ("", "import %", "%.@()"),
    ("", "from % import @", "@()"),
]
HEAD = """\
import enum, functools, os, pathlib, re, string, threading, types
import numpy, pydantic
HERE = pathlib.Path(os.environ['PROJECT'])
"""
MODULES = ["lib", "pkg.inner", "main"]
parts = st.tuples(st.sampled_from(HOLDERS), st.sampled_from(IMPORTS), st.sampled_from(MODULES))
numbers = itertools.count()


def write_project(folder, used, unused, texts, comment):
    sources = dict.fromkeys(MODULES, comment + HEAD)
    steps = {"step": ([], []), "other": ([], [])}
    for number, ((statements, value), imports, module) in enumerate([*used, *unused]):
        name = f"part{number}"
        (folder / f"{name}.txt").write_text(texts[number])
        os.environ[name] = texts[number]

        def filled(code, name=name, module=module, text=texts[number]):
            return code.replace("@", name).replace("%", module).replace("~", text)

        sources[module] += filled(f"{statements}\ndef @():\n    {comment}    return {value}\n")
        top, within, call = map(filled, ("", "pass", "@()") if module == "main" else imports)
        lines, calls = steps["step" if number < len(used) else "other"]
        sources["main"] += top + "\n"
        lines.append(within)
        calls.append(call)
    sources["main"] += "from batchmill.tasks import task\n"
    for name, (lines, calls) in steps.items():
        body = "; ".join([*lines, f"return {{'made': text + {' + '.join(calls)}}}"])
        sources["main"] += f"@task\ndef {name}(text):\n    {body}\n"
    (folder / "pkg").mkdir(exist_ok=True)
    for module, source in (sources | {"pkg.__init__": ""}).items():
        (folder / f"{module.replace('.', '/')}.py").write_text(source)


@contextlib.contextmanager
def imported(folder):
    importlib.invalidate_caches()
    try:
        with (
            mock.patch.object(sys, "path", [str(folder), *sys.path]),
            mock.patch.object(sys, "dont_write_bytecode", True),
        ):
            yield importlib.import_module("main").step
    finally:
        for name in (*MODULES, "pkg"):
            sys.modules.pop(name, None)


def test_an_edit_makes_results_stale_if_and_only_if_it_changes_them(mill):
    some = st.lists(parts, min_size=1, max_size=3)

    @settings(max_examples=int(os.environ.get("PROJECT_EXAMPLES", 50)), phases=[Phase.generate])
    @given(some, some, st.data())
    def check(used, unused, data):
        (folder := mill.folder / str(next(numbers))).mkdir()
        os.environ["PROJECT"] = str(folder)
        (folder / "rows.csv").write_text("id,text\na,one\nb,two\n")
        paths = {"input": folder / "rows.csv", "output": folder / "out.jsonl"}
        texts = ["old"] * (len(used) + len(unused))
        write_project(folder, used, unused, texts, "\n")
        with imported(folder) as step:
            job = api.run(step, workers=0, **paths)
            assert api.plan(step, **paths).to_run == 0
        before = job.to_arrow()["made"].to_pylist()

        edited = data.draw(st.integers(0, len(texts) - 1))
        texts[edited] = "new"
        write_project(folder, used, unused, texts, "# A comment.\n")
        with imported(folder) as step:
            plan = api.plan(step, **paths)
            by_a_loop = [step.function(text)["made"] for text in ("one", "two")]
        assert (by_a_loop != before) == (edited < len(used))
        assert (plan.to_run, bool(plan.refusal)) == (
            (0, False) if by_a_loop == before else (2, True)
        )

    check()
