_base_ = [
    "_base_/models/lsld.py",
    "_base_/datasets/llp.py",
    "_base_/schedules/lsld.py",
    "_base_/default_runtime.py",
]
dataset = dict(features="lsld", pseudo_labels="@labels")
text_encoders = dict(audio=dict(model="laion/clap-htsat-unfused"), visual=dict(model="ViT-B-16-quickgelu"))
# The authors' wording of each class.
_phrases = {
    "Speech": "Speeching",
    "Car": "Car",
    "Cheering": "Cheering",
    "Dog": "Dog",
    "Cat": "Cat",
    "Frying_(food)": "Frying food",
    "Basketball_bounce": "playing basketball",
    "Fire_alarm": "Fire alarm ringing",
    "Chainsaw": "Chainsaw",
    "Cello": "playing the Cello",
    "Banjo": "playing the Banjo",
    "Singing": "Singing",
    "Chicken_rooster": "Chicken",
    "Violin_fiddle": "playing the Violin",
    "Vacuum_cleaner": "Vacuum cleaner",
    "Baby_laughter": "Baby laughter",
    "Accordion": "playing the Accordion",
    "Lawn_mower": "Lawn-mower",
    "Motorcycle": "Motorcycle",
    "Helicopter": "Helicopter",
    "Acoustic_guitar": "playing the guitar",
    "Telephone_bell_ringing": "Telephone bell ringing",
    "Baby_cry_infant_cry": "Baby cry",
    "Blender": "Blender",
    "Clapping": "Clapping",
}
stages = dict(labels=dict(type="SubsetLabel", phrases=_phrases))
