"""The examples in the manual run, and so does the package once it is installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import DUMMY, ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """Those that need a cluster or a store are marked `<!-- not run -->`."""
    found = re.findall(rf"(<!-- not run -->\n)?```{language}\n(.*?)```", page.read_text(), re.S)
    return [code for marked, code in found if not marked]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path):
    shutil.copytree(DUMMY, tmp_path / "dummy_data")
    for code in blocks(page, "yaml"):
        (tmp_path / code.split()[1]).write_text(code)  # Its first line is `# NAME`.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"TFDS_DATA_DIR": "default", "PATH": path}}
    for commands in blocks(page, "sh"):
        done = subprocess.run(["bash", "-ec", commands], capture_output=True, text=True, **options)
        assert not done.returncode, done.stderr
    if code := blocks(page, "python"):
        (tmp_path / "page.py").write_text("\n".join(code))
        python("import runpy; runpy.run_path('page.py', run_name='__main__')", **options)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_a_wheel_works_outside_the_checkout(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", tmp_path / "site", ROOT], check=True)
    code = """
        import sys, h5_tfds
        from h5_tfds.cli.main import main
        assert not main(["build", sys.argv[1], "--name", "shapes", "--data-dir", "out"])
        assert not main(["catalog", "site", "--data-dir", "out", "--out", "pages"])
        print(h5_tfds.__file__)
    """
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path / "site") in python(code, DUMMY / "shapes.h5", cwd=tmp_path, env=env).stdout
    assert (tmp_path / "pages/datasets/shapes-1.0.0.html").exists()
