"""The prompt templates that methods apply to class names."""

from typing import NamedTuple

NO_EVENT = "There is no event in this segment"
TENCATS_TEMPLATES = {"audio": "This is the sound of {}", "visual": "This is a photo of {}"}
TEMTG_TEMPLATES = {
    "audio": "This is the sound of {} audio event",
    "visual": "This is the image of {} visual event",
}
# A description's embedding is its mean over these. CLAP is sensitive to the wording, and SigLIP is not.
ZERO_SHOT_TEMPLATES = {
    "audio": ("This is a sound of {}", "{}", "the sound of {}.", "{} can be heard."),
    "visual": ("a photo of {}.",),
}


class Sentences(NamedTuple):
    """The prompts for which a module or a stage requests embeddings."""

    modality: str
    texts: list[str]
    in_feature_space: bool = True  # whether they are compared with the features
    one_for_each_class: bool = False  # one per class and then "no event", so a class table can replace them


def build_class_prompts(template: str, classes: list[str]) -> list[str]:
    return [template.replace("{}", name.replace("_", " ").lower()) for name in classes]


def build_zero_shot_prompts(modality: str, descriptions: list[str]) -> list[str]:
    """Return every description in the first template, then in the second, and so on."""
    return [
        prompt
        for template in ZERO_SHOT_TEMPLATES[modality]
        for prompt in build_class_prompts(template, descriptions)
    ]
