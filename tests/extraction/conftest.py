import pytest
from extraction.clips import write_clip


@pytest.fixture
def videos(tmp_path):
    for name, seconds in {"a": 2, "b": 3, "c": 1}.items():
        write_clip(tmp_path / "videos" / f"{name}.mp4", seconds)
    return tmp_path / "videos"
