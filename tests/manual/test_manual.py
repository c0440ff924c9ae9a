"""The README, the guides and the tutorial work as they are written."""

import re
import shlex
from pathlib import Path

import nbformat
import pytest
from extraction.clips import write_clip
from manual.blocks import find_missing_lines, parse_blocks, run_command
from nbclient import NotebookClient

from avvp_zoo import list_configs
from avvp_zoo.benchmark.suites import SUITES
from avvp_zoo.cli import build_command_parser
from avvp_zoo.data.datasets.demo import write_demo

REPOSITORY = Path(__file__).resolve().parents[2]
GUIDES = [
    REPOSITORY / "README.md",
    REPOSITORY / "docs/install.md",
    *sorted(REPOSITORY.glob("docs/guides/*.md")),
]
PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])
# These need pretrained networks. They run with tiny random ones, which find other events than those shown.
VIDEO_GUIDES = ("prediction.md", "own_videos.md")


def get_page_id(page):
    return page.relative_to(REPOSITORY).as_posix()


@pytest.fixture
def clone(tmp_path, monkeypatch, environment):
    """Make the current directory look like a new clone whose environment is activated."""
    for directory in ("configs", "examples", "tools"):
        (tmp_path / directory).symlink_to(REPOSITORY / directory)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


def write_user_files():
    """Write the files that a reader brings, and the corrections that they would make in the browser."""
    write_clip(Path("clip.mp4"), 3)
    labels = ["file,labels,start,end,modality"]
    reviews = ["filename,onset,offset,event_labels,modality"]
    for index in range(10):
        write_clip(Path(f"videos/clip_{index}.mp4"), 2 + index / 5)
        label = ("Dog", "Rain")[index % 2]
        labels.append(f"clip_{index}.mp4,{label},0,1,both")
        reviews.append(f"clip_{index},0,1,{label},audio-visual")
    Path("labels.csv").write_text("\n".join(labels))
    Path("corrections.csv").write_text("\n".join(reviews))


def adapt_to_test_environment(argv):
    argv = ["siglip" if argument == "clip:ViT-B-32" else argument for argument in argv]
    if argv[:2] == ["avvp", "review"]:
        has_all_videos = Path(argv[2], "clip_0.json").exists()
        return [*argv, "--no-browser", *(["--load", "corrections.csv"] if has_all_videos else [])]
    return argv


def run_page(page, compare_outputs=True):
    printed = ""
    for block in parse_blocks(page):
        if block.title == "Output":
            assert block.text.strip(), "An output block is empty."
            assert not compare_outputs or not find_missing_lines(block.text, printed), printed
        elif block.title:
            Path(block.title).write_text(block.text, encoding="utf-8")
        elif block.directive != "not run" and block.language in ("bash", "python"):
            Path("snippet.py").write_text(block.text, encoding="utf-8")
            for argv in block.parse_commands() if block.language == "bash" else [["python", "snippet.py"]]:
                succeeded, printed = run_command(adapt_to_test_environment(argv))
                assert succeeded == (block.directive != "fails"), f"{shlex.join(argv)}\n{printed}"


@pytest.fixture(scope="module")
def small_demo_cache(tmp_path_factory):
    """A cache whose demo dataset has a fifth of the training videos. The guides' numbers are not compared."""
    cache_dir = tmp_path_factory.mktemp("small_demo_cache")
    write_demo(cache_dir / "demo" / "v1", {"train": 96, "val": 60, "test": 60})
    return cache_dir


@pytest.mark.parametrize("page", GUIDES, ids=get_page_id)
def test_guide_runs(page, clone, small_demo_cache, monkeypatch, request):
    monkeypatch.setenv("AVVP_CACHE", str(small_demo_cache))
    if page.name in VIDEO_GUIDES:
        request.getfixturevalue("tiny_weights")
        write_user_files()
    run_page(page, compare_outputs=page.name not in VIDEO_GUIDES)


@pytest.mark.parametrize(
    "text",
    [
        "```bash\navvp list nothing\n```",
        "<!-- fails -->\n```bash\navvp --version\n```",
        "```python\nimport avvp_zoo.nothing\n```",
        '```python\nprint("mean 70.1")\n```\n\n```text title="Output"\nscore 70.1\n```',
    ],
)
def test_incorrect_guide_fails(text):
    Path("guide.md").write_text(text)
    with pytest.raises(AssertionError):
        run_page(Path("guide.md"))


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_documented_flags_and_configs_exist(page):
    blocks = parse_blocks(page)
    for argv in (argv for block in blocks if block.language == "bash" for argv in block.parse_commands()):
        if argv[0] == "avvp" and argv[1] != "--version":
            build_command_parser(argv[1]).parse_args(argv[2:])
    text = "" if page.name == "CHANGELOG.md" else page.read_text(encoding="utf-8")
    configs = set(
        re.findall(r"(?<![\w*/])([a-z]\w*_(?:llp|unav100|lfav|ave|custom|demo|table\d))\b(?!\.py)", text)
    )
    assert configs - {*list_configs(), *SUITES} <= {"uwav_custom"}  # Its page says why there is none.


def test_tutorial_matches_saved_output(clone):
    def collect_output(notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
        return "\n".join(output.get("text", "") for output in outputs)

    notebook = nbformat.read(REPOSITORY / "docs/tutorial.ipynb", as_version=4)
    expected = collect_output(notebook)
    NotebookClient(notebook, coalesce_streams=True).execute()
    assert "100% in" in str(notebook.cells) and "baseline: epoch 6/6, loss" in str(notebook.cells)
    assert "smooth is better" in expected
    assert not find_missing_lines(re.sub(r"Benchmark:.*", "", expected), collect_output(notebook))


def test_readme_scores_match_model_zoo():
    zoo = (REPOSITORY / "model_zoo.md").read_text(encoding="utf-8")
    readme = (REPOSITORY / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \[(.+?)\]\S+ \|.*\|.*\| *([\d.]*) \| ([\d.]+) \|$", readme, re.MULTILINE)
    assert len(rows) >= 5
    for name, published, measured in rows:
        assert re.search(rf"^\| \[{re.escape(name)}\](?:[^|]*\|){{4}} {measured} \|", zoo, re.MULTILINE), name
        assert not published or f"| {name} | {published} |" in zoo, name
