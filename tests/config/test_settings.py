from pathlib import Path

import pytest

from avvp_zoo import AVVPError
from avvp_zoo.config import load_settings


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("param_scheduler", 3, "param_scheduler must be a dict(...) or a list, got 3."),
        ("optim_wrapper.clip_grad", "norm", "optim_wrapper.clip_grad must be a dict(...), got 'norm'."),
        ("train_cfg.max_epochs", True, "train_cfg.max_epochs must be an integer, got True."),
        ("train_cfg.max_epochs", 0, "train_cfg.max_epochs must be an integer >= 1, got 0."),
        ("validate", "no", "validate must be True or False, got 'no'."),
    ],
)
def test_load_settings_rejects_invalid_value(key, value, message):
    with pytest.raises(AVVPError) as raised:
        load_settings("han_custom", {key: value})
    assert str(raised.value) == message


def test_load_settings_normalises_paths_and_tuples():
    settings = load_settings(
        "han_custom", {"data_root": Path("root"), "custom_hooks": ({"type": "EMAHook"},)}
    )
    assert settings.data_root == "root"
    assert settings.custom_hooks == [{"type": "EMAHook"}]
