"""The manual's code, commands and links are right, and the examples and benchmarks run."""

import ast
import contextlib
import importlib.util
import pydoc
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import click
import dask.cli
import numpy as np
import pytest
import scipy.sparse as sp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

import dask_distspmm as dsp
from benchmarks import bed
from benchmarks.manual import code_of
from benchmarks.matrices import banded
from benchmarks.timing import race

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")])
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
#: How the manual writes the address of the reader's own scheduler.
SCHEDULER = re.compile(r"(?:tcp://)?[\w.-]+:8786")
PUBLIC = [
    *(name for name in dsp.__all__ if name != "csgraph"),
    *(f"csgraph.{name}" for name in dsp.csgraph.__all__),
]
NEEDS_A_GPU = pytest.mark.skip(
    reason="gpu.md's Python needs a GPU: `make gpu-check` runs all of it, and "
    "tests/kernels/cuda runs its product on a stand-in"
)


def python(*args, folder=ROOT):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=folder, check=True, stdout=-1, text=True).stdout


def blocks_of(page, language):
    return [code for kind, code in FENCED.findall(page.read_text()) if kind == language]


def commands_in(block):
    """The words of each command, without comments and leading variables."""
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r"\$\(.*?\)", "x", line), comments=True)
        while words and re.match(r"\w+=", words[0]):
            del words[0]
        if words:
            yield words[:-1] if words[-1] == "&" else words


# The manual's Python


@contextlib.contextmanager
def the_guides_cluster(folder):
    """A scheduler and two workers on loopback, from the guide's own commands."""
    (block,) = (b for b in blocks_of(ROOT / "docs/guide.md", "sh") if "worker" in b)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    scheduler, worker = commands_in(SCHEDULER.sub(address, block))
    worker += ["--nthreads", "1"]
    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        for words in ([*scheduler, "--port", str(port)], worker, worker):
            command = [sys.executable, "-m", *words, *local]
            process = stack.enter_context(subprocess.Popen(command, cwd=folder))
            stack.callback(process.terminate)
        yield address


def run_in(folder, code, as_script):
    """A script is imported again by each worker process, and other code is not."""
    with contextlib.ExitStack() as stack:
        if SCHEDULER.search(ast.unparse(ast.parse(code))):  # and not just in a comment
            code = SCHEDULER.sub(stack.enter_context(the_guides_cluster(folder)), code)
        if as_script:
            (folder / "pasted.py").write_text(code)
        python(*(["pasted.py"] if as_script else ["-c", code]), folder=folder)


def case(page, *values, id):
    return pytest.param(*values, id=id, marks=[NEEDS_A_GPU] * (page.name == "gpu.md"))


@pytest.mark.slow
@pytest.mark.parametrize("page", [case(p, p, id=p.name) for p in PAGES if code_of(p)])
def test_code_in_the_manual(page, tmp_path):
    run_in(tmp_path, "\n".join(code_of(page)), as_script=False)


def starts_processes(code):
    is_on_threads = "processes=False" in code
    return bool(re.search(r"\b(Client|LocalCluster)\(", code)) and not is_on_threads


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        case(page, code, id=f"{page.name}-{n}")
        for page in PAGES
        for n, code in enumerate(code_of(page))
        if re.search("^if __name__", code, re.MULTILINE)
        or (n == 0 and starts_processes(code))
    ],
)
def test_a_block_that_starts_workers_can_be_pasted_as_a_script(code, tmp_path):
    run_in(tmp_path, code, as_script=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_no_code_in_the_manual_is_left_out(page):
    text = page.read_text()
    assert "```" not in FENCED.sub("", text)
    assert blocks_of(page, "python") == code_of(page)
    for kind, block in FENCED.findall(text):
        assert kind in ("python", "sh", "text", "")
        if kind == "python":
            ast.parse(block)  # also where it can't be run
        elif kind != "sh":  # output, or a drawing
            assert not re.search(
                r"^(import|from|pip|make|python) ", block, re.MULTILINE
            )


# The manual's shell commands. Most install something, run for long or never end, so they
# are checked against what they name.


def check_make(words):
    dry_run = ["make", "--dry-run", "--no-print-directory", *words]
    subprocess.run(dry_run, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


def check_pip(words):
    assert words[0] in ("install", "wheel")
    for word in (word for word in words[1:] if not word.startswith("-")):
        source = word.partition("[")[0]
        if source.endswith(".whl"):
            name, version, *_ = parse_wheel_filename(Path(source).name)
            assert (name, str(version)) == (PROJECT["name"], dsp.__version__)
        if source == "." or source.endswith(".whl"):
            word = PROJECT["name"] + word.removeprefix(source)
        requirement = Requirement(word)
        if canonicalize_name(requirement.name) == PROJECT["name"]:
            assert requirement.extras <= PROJECT["optional-dependencies"].keys()


def check_dask(words):
    """Click parses the options and arguments, and runs nothing."""
    points = metadata.entry_points(group="dask_cli")
    command = points[words[0]].load() if words[0] in points.names else None
    command, words = command or dask.cli.cli.commands[words[0]], words[1:]
    while isinstance(command, click.Group):
        name = next(word for word in words if not word.startswith("-"))
        command, words = command.commands[name], words[words.index(name) + 1 :]
    *_, surplus, _ = command.make_parser(click.Context(command)).parse_args(words)
    assert surplus == []


def check_python(words):
    if words[0] == "-m":
        path = Path(importlib.util.find_spec(words[1]).origin)
        path = path.with_name("__main__.py") if path.stem == "__init__" else path
    else:
        path = ROOT / words[0]
    assert path.is_file()
    if options := {word.partition("=")[0] for word in words if word.startswith("--")}:
        usage = python(*words[: 1 + (words[0] == "-m")], "--help")
        assert options <= set(re.findall(r"--[\w-]+", usage))


def check_pytest(words):
    paths = [word for word in words if word.startswith("tests")]
    assert all((ROOT / path).exists() for path in paths)


CHECKS = {
    "make": check_make,
    "pip": check_pip,
    "dask": check_dask,
    "python": check_python,
    "pytest": check_pytest,
}
SHELL = [(page.name, block) for page in PAGES for block in blocks_of(page, "sh")]


@pytest.mark.parametrize("block", [pytest.param(b, id=page) for page, b in SHELL])
def test_the_syntax_of_a_shell_block(block):
    subprocess.run(["bash", "-n"], input=block, text=True, check=True)


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, id=f"{page}: {' '.join(words[:3])}")
        for page, block in SHELL
        for words in commands_in(block)
    ],
)
def test_a_command_in_the_manual(words):
    if words[0] not in CHECKS:
        pytest.skip(f"only the syntax of `{shlex.join(words)}` is checked")
    CHECKS[words[0]](words[1:])


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("make tset", subprocess.CalledProcessError),
        ("pip install .[io,dashbaord]", AssertionError),
        ("pip install dask_distspmm-0.0.1-py3-none-any.whl", AssertionError),
        ("dask scheduler --prelaod dask_distspmm", click.NoSuchOption),
        ("dask distspmm multiply A B C", AssertionError),
        ("python examples/absent.py", AssertionError),
        ("pytest tests/absent", AssertionError),
    ],
)
def test_a_wrong_command_would_be_noticed(command, error):
    program, *words = command.split()
    with pytest.raises(error):
        CHECKS[program](words)


# Links, and the list of public names


def anchors_of(page):
    """As GitHub makes them from the headings, with a number for one that repeats."""
    anchors = []
    for heading in re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.M):
        words = re.sub(r"\]\(.*?\)", "", heading).strip().lower()
        anchors.append(re.sub(r"[^\w -]", "", words).replace(" ", "-"))
    return {
        f"{anchor}-{earlier}" if (earlier := anchors[:n].count(anchor)) else anchor
        for n, anchor in enumerate(anchors)
    }


def links_of(page):
    prose = re.sub(r"`[^`]*`", "code", FENCED.sub("", page.read_text()))
    return [x for x in re.findall(r"\]\((\S+?)\)", prose) if "://" not in x]


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    assert [x for x in links_of(page) if not leads_somewhere(x, page)] == []


def test_the_source_names_only_pages_that_exist():
    links = {
        link
        for folder in ("dask_distspmm", "examples", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())
    }
    assert "docs/formats.md" in links
    assert [x for x in links if not leads_somewhere(x, ROOT / "README.md")] == []


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) <= {readme, *(ROOT / link for link in links_of(readme))}


def test_help_starts_with_a_line_for_each_function():
    text = pydoc.render_doc(dsp, renderer=pydoc.plaintext)
    opening = text.partition("DESCRIPTION\n")[2].partition("\n\n")[0]
    listed = re.findall(r"^ {8}([\w.]+)  +\S", opening, re.MULTILINE)
    assert sorted(listed) == sorted(set(PUBLIC) - {"Plan", "Report"})
    assert text.splitlines().index("DESCRIPTION") < 6
    assert "SUBMODULES" not in text


def test_the_api_page_names_every_function():
    named = re.findall(r"`([\w.]+)[`(]", (ROOT / "docs/api.md").read_text())
    assert set(PUBLIC) <= set(named)


# The examples and the benchmarks


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    sorted({*ROOT.glob("examples/*.py")} - {ROOT / "examples/gcn.py"}),
    ids=lambda p: p.name,
)
def test_example(script):
    assert "match SciPy" in python(script)


@pytest.mark.slow
def test_the_gcn_learns_as_one_process_of_pytorch_does(tmp_path):
    torch = pytest.importorskip("torch")
    from benchmarks import training

    rng = np.random.default_rng(0)
    labels, pairs = rng.integers(3, size=300), rng.integers(300, size=(4000, 2))
    pairs = np.unique(pairs[np.ptp(labels[pairs], axis=1) == 0], axis=0)
    features = rng.standard_normal((300, 8), "f4") + np.eye(8, dtype="f4")[labels]
    files = [tmp_path / name for name in ("edges.txt", "features.npy", "labels.npy")]
    np.savetxt(files[0], pairs, "%d")
    np.save(files[1], features)
    labels[::2] = -1
    np.save(files[2], labels)
    output = python(
        *(ROOT / "examples/gcn.py", files[0], "--features", files[1]),
        *("--labels", files[2], "--workers", 3, "--epochs", 20),
    )

    links = np.eye(300, dtype="f4")
    links[*pairs.T] = links[*pairs.T[::-1]] = 1
    links /= np.sqrt(np.outer(links.sum(1), links.sum(1)))
    expected = training.by_pytorch(torch.tensor(links), features, labels, 20)[0]
    np.testing.assert_allclose([*map(float, output.split()[3::4])], expected, 1e-4)
    assert expected[-1] < expected[0] / 3


@pytest.mark.slow
def test_the_benchmark_prints_ratios():
    output = python("-m", "benchmarks", "--scale", 8, "--parts", "threads")
    assert "persist against SciPy: " in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "line"),
    [
        ("loops", "plain Dask against spmd: "),
        ("selector", "over the best forced choice's: "),
        ("building", "5 hops"),
    ],
)
def test_the_benchmark_of_chains_runs(part, line, tmp_path):
    sp.save_npz(tmp_path / "mesh.npz", banded(500, reach=20))
    options = ("--scale", 8, "--repeats", 1, "--columns", 2, "--hops", 3)
    options += ("--lengths", 5, "--matrices", tmp_path, "--parts", part)
    assert line in python("-m", "benchmarks.chains", *options)


@pytest.mark.slow
def test_two_nodes_in_namespaces_move_what_was_planned():
    if reason := bed.unavailable():
        pytest.skip(reason)
    nodes, planned, counted = python("-c", TWO_NODES).split()
    assert nodes == "2"
    assert int(planned) <= int(counted) < 1.05 * int(planned) + 1e6
    assert int(planned) > 2e6


TWO_NODES = """
from benchmarks import bed
bed.enter()
from benchmarks import matrices, nodes, timing
import dask_distspmm as dsp

network = bed.Bed(2)
with network.cluster(2) as client:
    track = nodes.Track(network, client, 1)
    M, X = matrices.rmat(14), timing.operand(1 << 14, 128)
    A, B = dsp.prepare(M), track.cut(X)
    product = nodes.ours(A, B, move="both")
    timing.check("the product", product(), timing.by_scipy(M, X))
    nodes.settle(client)
    plan = dsp.plan(A, B, move="both")
    nodes.settle(client)
    print(plan.topology.nodes, plan.bytes_between_nodes, track.counted(product))
    C = dsp.spmd(lambda A, X: A @ X, A, B)
    timing.check("the loop", C, timing.by_scipy(M, X))
"""


def test_the_benchmark_refuses_a_wrong_result():
    right = np.ones((4, 2), "f4")
    for wrong in (right * 1.001, right * np.nan, right[:3]):
        with pytest.raises(AssertionError, match="wrong"):
            race({"wrong": wrong.copy}, right, 1)
