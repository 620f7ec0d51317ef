"""The manual agrees with the code. test_readme.py runs its recipes."""

import re
import subprocess

from harness import REPOSITORY

DOCS = REPOSITORY / "docs"
REFERENCE = (DOCS / "reference.md").read_text()
COMMANDS = (REPOSITORY / "api/commands.txt").read_text()  # a Go test holds this to the binary
FLAG = r"(?<![\w-])--?[a-z][\w-]*"


def test_the_reference_has_every_command_and_flag_and_no_other():
    commands = re.findall(r"^muster (kv \w+|[\w-]+)", COMMANDS, re.MULTILINE)
    assert {command for command in commands if f"`muster {command}" not in REFERENCE} == set()
    described = re.sub(r"\]\(.*?\)|`ssh .*?`", "", REFERENCE)
    assert set(re.findall(FLAG, described)) == set(re.findall(FLAG, COMMANDS))


def test_the_reference_has_every_variable_and_no_other():
    patterns = "*.go", "cmd/**/*.go", "internal/**/*.go", "python/**/*.py"
    sources = [path for pattern in patterns for path in REPOSITORY.glob(pattern) if not path.name.endswith("_test.go")]
    used = {name for path in sources for name in re.findall(r'"(MUSTER_\w+)', path.read_text())}
    assert set(re.findall(r"MUSTER_\w+", REFERENCE)) == used


def test_every_json_field_and_metric_is_described():
    fields = re.findall(r"\.(\w+)", (REPOSITORY / "api/json.txt").read_text())
    metrics = re.findall(r"^muster_(\w+)", (REPOSITORY / "api/metrics.txt").read_text(), re.MULTILINE)
    text = REFERENCE + "".join((DOCS / f"{page}.md").read_text() for page in ("failures", "debugging", "doctor"))
    assert {name for name in fields + metrics if f"`{name}`" not in text} == set()


def test_imports_point_down_the_table_of_packages():
    table = (DOCS / "architecture.md").read_text().partition("## Packages")[2]
    order = re.findall(r"^\| `(.+?)` \|", table, re.MULTILINE)
    listing = [
        "go",
        "list",
        "-buildvcs=false",
        "-f",
        '{{.ImportPath}} {{join .Imports " "}}',
        ".",
        "./cmd/...",
        "./internal/...",
    ]
    lines = subprocess.check_output(listing, cwd=REPOSITORY, text=True).splitlines()
    module = lines[0].split()[0]

    def row(path):
        path = path.removeprefix(module).lstrip("/").removeprefix("internal/") or "."
        return max((name for name in order if f"{path}/".startswith(f"{name}/")), key=len, default=path)

    imports = [[row(path) for path in line.split() if path.startswith(module)] for line in lines]
    assert {package for package, *_ in imports} == set(order), "the table in docs/architecture.md lists each package"
    upward = [
        (package, name) for package, *used in imports for name in used if order.index(name) < order.index(package)
    ]
    assert upward == []


def test_the_files_that_the_architecture_names_exist():
    names = re.findall(r"`((?:\w+/)+\w+\.(?:go|py))`", (DOCS / "architecture.md").read_text())
    assert len(names) > 30
    assert [name for name in names if not any((REPOSITORY / top / name).exists() for top in ("", "internal"))] == []


def test_the_readmes_figures_are_the_current_ones():
    speed = (REPOSITORY / "README.md").read_text().partition("## Speed")[2].partition("\n## ")[0]
    rows = [re.findall(r"[\d.]+ [mµ]?s\b", line)[:2] for line in speed.splitlines() if re.search(r"s \| \d", line)]
    measured = (DOCS / "performance.md").read_text().splitlines()
    assert len(rows) == 4
    rows += re.findall(
        r"takes ([\d.]+ m?s), where torchrun's restart takes ([\d.]+ m?s)", (REPOSITORY / "README.md").read_text()
    )
    assert len(rows) == 5
    assert [row for row in rows if not any(all(f"| {time} |" in line for time in row) for line in measured)] == []


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    readme, pages, broken = REPOSITORY / "README.md", list(DOCS.glob("*.md")), []
    for page in readme, *pages:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    assert [page.name for page in pages if f"(docs/{page.name}) |" not in readme.read_text()] == []
