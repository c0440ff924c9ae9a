"""LLP's classes in their official order, with the constants that papers publish for each."""

from typing import NamedTuple


class LLPClass(NamedTuple):
    """One of LLP's classes. Each pair is (audio, visual)."""

    name: str
    prompts: tuple[str, str]  # VALOR's, for CLAP and CLIP; the misspellings are in the original
    thresholds: tuple[float, float]  # VALOR's, on those models' logits
    noise_ratios: tuple[float, float]  # as released with CMPAE and CoLeaF


LLP_CLASSES = [
    LLPClass("Speech", ("speech", "people talking"), (0, 20), (0.064555, 0.993986)),
    LLPClass("Car", ("car", "a car"), (0, 15), (0.056090, 0.035256)),
    LLPClass("Cheering", ("cheering", "people cheering"), (1, 18), (0.020833, 0.090909)),
    LLPClass("Dog", ("dog", "a dog"), (4, 14), (0.040736, 0.081472)),
    LLPClass("Cat", ("cat", "a cat"), (6, 15), (0.067708, 0.083333)),
    LLPClass("Frying_(food)", ("frying (food)", "frying food"), (-2, 18), (0.049563, 0.078717)),
    LLPClass(
        "Basketball_bounce", ("basketball bounce", "people playing basketball"), (4, 18), (0.043956, 0.028571)
    ),
    LLPClass("Fire_alarm", ("fire alarm", "a fire alarm"), (4, 15), (0.022936, 0.055046)),
    LLPClass("Chainsaw", ("chainsaw", "a chainsaw"), (2, 15), (0.073579, 0.076923)),
    LLPClass("Cello", ("cello", "a cello"), (2, 15), (0.046512, 0.117940)),
    LLPClass("Banjo", ("banjo", "a banjo"), (2, 15), (0.016129, 0.172043)),
    LLPClass("Singing", ("singing", "people singing"), (1, 18), (0.044369, 0.141638)),
    LLPClass(
        "Chicken_rooster", ("chicken, rooster", "a chicken or a rooster"), (2, 15), (0.043478, 0.048055)
    ),
    LLPClass("Violin_fiddle", ("violin fiddle", "a violin"), (3, 15), (0.039808, 0.161977)),
    LLPClass("Vacuum_cleaner", ("vacuum cleaner", "a vaccum cleaner"), (0, 15), (0.034343, 0.068687)),
    LLPClass("Baby_laughter", ("baby laughter", "a laughing baby"), (2, 15), (0.020548, 0.095890)),
    LLPClass("Accordion", ("accordion", "an accordion"), (2, 15), (0.053933, 0.141573)),
    LLPClass("Lawn_mower", ("lawn mower", "a lawnmower"), (2, 15), (0.044643, 0.075893)),
    LLPClass("Motorcycle", ("motorcycle", "a motorcycle"), (0, 15), (0.038929, 0.075426)),
    LLPClass("Helicopter", ("helicopter", "a helicopter"), (2, 16), (0.042589, 0.066440)),
    LLPClass("Acoustic_guitar", ("acoustic guitar", "a acoustic guiter"), (-1, 14), (0.043738, 0.166998)),
    LLPClass(
        "Telephone_bell_ringing",
        ("telephone bell ringing", "a ringing telephone"),
        (2, 15),
        (0.030303, 0.171717),
    ),
    LLPClass("Baby_cry_infant_cry", ("baby cry, infant cry", "a crying baby"), (3, 15), (0.037209, 0.086047)),
    LLPClass("Blender", ("blender", "a blender"), (3, 15), (0.037801, 0.048110)),
    LLPClass("Clapping", ("clapping", "hands clapping"), (0, 18), (0.048780, 0.256098)),
]
