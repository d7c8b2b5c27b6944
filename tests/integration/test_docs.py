"""The snippets, links and examples of the documentation."""

import inspect
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.execution import PROJECT_DIRECTORY, run_python

import cgd

PAGES = [PROJECT_DIRECTORY / "README.md", *sorted((PROJECT_DIRECTORY / "docs").glob("*.md"))]
# Regular expression that the output of each example must match.
EXPECTED_OUTPUT_PATTERNS = {
    "diabetes": r"backend: cython(?s:.*)closed form +631992\.9",
    "learning_rates": r"diverged in epoch 2",
    "nielsen": r"test accuracy: 0\.9[5-9]",
    "polynomial": r"year\^6",
    "three_descents": r"batch: cost 1\.02",
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_resolve(page, tmp_path, monkeypatch):
    text, namespace = page.read_text(encoding="utf-8"), {}
    monkeypatch.chdir(tmp_path)
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, namespace)
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link


def test_examples_print_expected_output(tmp_path, subtests):
    environment = {}
    if "CGD_DATA" in os.environ:
        environment["CGD_DATA"] = str(Path(os.environ["CGD_DATA"]).resolve())
    with ThreadPoolExecutor(2) as pool:
        futures = {
            path.stem: pool.submit(run_python, path, cwd=tmp_path, **environment)
            for path in sorted((PROJECT_DIRECTORY / "examples").glob("*.py"))
        }
    for name, future in futures.items():
        with subtests.test(name):
            assert re.search(EXPECTED_OUTPUT_PATTERNS[name], future.result())


def test_reference_documents_every_public_name_and_parameter():
    text = (PROJECT_DIRECTORY / "docs" / "reference.md").read_text(encoding="utf-8")
    public_members = {name: getattr(cgd, name) for name in cgd.__all__}
    public_members |= {name: getattr(cgd.plot, name) for name in cgd.plot.__all__}
    for name, member in public_members.items():
        takes_arguments = inspect.isfunction(member) or hasattr(member, "get_params")
        for identifier in name, *(inspect.signature(member).parameters if takes_arguments else ()):
            assert re.search(rf"\b{identifier}\b", text), identifier
