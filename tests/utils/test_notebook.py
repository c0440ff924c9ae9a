"""Progress lines in a notebook, with a stand-in for the kernel. The tutorial's test runs a real one."""

import logging
from pathlib import Path
from unittest.mock import Mock

import IPython
import IPython.display
import pytest

import avvp_zoo
from avvp_zoo.utils.console import logger, show_progress


@pytest.fixture
def outputs(monkeypatch):
    """The outputs of a cell, each as the list of the texts that it has shown."""

    def display(bundle, **_):
        texts = [bundle["text/plain"]]
        outputs.append(texts)
        return Mock(update=lambda bundle, **_: texts.append(bundle["text/plain"]))

    outputs = []
    shell = Mock()
    monkeypatch.setattr(IPython, "get_ipython", lambda: shell)
    monkeypatch.setattr(IPython.display, "display", display)
    monkeypatch.setattr(logger, "level", logging.NOTSET)
    return outputs


def test_train_updates_one_output_with_its_stages(outputs, roots):
    config = Path(__file__).resolve().parents[2] / "examples/student_demo.py"
    options = {"data_root": str(roots["Demo"]), "train_cfg.max_epochs": 2, "model.width": 16}
    teacher = {"type": "Train", "config": "han_custom", "options": {"train_cfg.max_epochs": 1}}
    run = avvp_zoo.train(config, options | {"stages.teacher": teacher})
    (texts,) = outputs
    teacher_line, training_line, labels_line, student_line = texts[-1].splitlines()
    assert (teacher_line, labels_line) == ("Stage teacher", "Stage labels")
    assert training_line.startswith("  Training") and "epoch 1/1, loss" in training_line
    last_epoch = run.read_history()[-1]
    assert (
        f"2/2, loss {last_epoch['losses']['loss']:.4f}, val mean {last_epoch['val']['mean']:.1f}"
        in student_line
    )
    assert "100% in" in student_line
    assert any("0% -:--:-- left  student_demo: epoch 0/2" in text for text in texts)


def test_repeated_bars_share_one_bounded_output(outputs):
    with show_progress("Packing", 1) as advance:
        advance(1)
    assert not outputs
    for index in range(30):
        with show_progress(f"Run {index}", 2, lambda: "details") as advance:
            advance(1)
    (texts,) = outputs
    assert len(texts[-1].splitlines()) == 12
    assert "50% stopped after" in texts[-1].splitlines()[-1]


def test_no_output_with_quiet_logger_or_in_terminal_ipython(outputs, monkeypatch):
    for level, shell in [(logging.WARNING, Mock()), (logging.NOTSET, object())]:
        monkeypatch.setattr(logger, "level", level)
        monkeypatch.setattr(IPython, "get_ipython", Mock(return_value=shell))
        with show_progress("Training", 1, lambda: "details") as advance:
            advance(1)
    assert not outputs
