"""The background vocabulary, with which `SparseCoding` explains whatever the classes do not."""

FAINT_NOISES = ["silence", "background noise", "static", "a hum", "hissing", "rustling", "whispering"]
_AUDIO_PHRASES = """
a beep, a click, a thud, a bang, scraping, tapping, buzzing, squeaking, rattling, rumbling, an echo, speech,
shouting, screaming, laughter, crying, singing, humming a tune, whistling, coughing, sneezing, breathing,
snoring, chewing, footsteps, clapping, cheering, a crowd, children playing, a baby, a heartbeat, a dog,
a cat, a bird, a crow, an owl, a pigeon, a duck, a chicken, a cow, a pig, a sheep, a horse, a lion, a frog,
crickets, a bee, music, a piano, a guitar, an electric guitar, a violin, a flute, a trumpet, a saxophone,
drums, an organ, a synthesizer, an orchestra, a choir, a harp, a xylophone, a bell, church bells,
wind chimes, wind, thunder, rain, a stream, a waterfall, sea waves, splashing, dripping water,
pouring water, boiling water, crackling fire, a car, a car horn, traffic, a truck, a bus, a motorcycle,
a train, an airplane, a helicopter, a boat, a bicycle, a siren, an alarm, a telephone, a doorbell, a door,
knocking, a ticking clock, typing on a keyboard, a printer, a camera, writing, paper, a zipper, keys, coins,
dishes, chopping food, frying, a microwave oven, a blender, a toilet, a shower, brushing teeth,
a hair dryer, a vacuum cleaner, a washing machine, an air conditioner, a fan, a sewing machine, a hammer,
a drill, a saw, a chainsaw, a lawn mower, a jackhammer, breaking glass, a gunshot, an explosion, fireworks,
a bouncing ball, a video game
"""
_VISUAL_PHRASES = """
nothing, a black screen, a blank screen, a blur, noise, a pattern, text, a logo, a diagram, a map, a poster,
a presentation slide, a web page, a drawing, a painting, a cartoon, a video game, a person, a man, a woman,
a child, a baby, a face, hands, feet, a crowd, clothes, a dog, a cat, a bird, a duck, a chicken, a horse,
a cow, a sheep, a pig, a rabbit, a rodent, a bear, a monkey, a wild animal, a reptile, a frog, a fish,
an insect, a spider, a tree, a flower, leaves, grass, a forest, a field, a garden, a mountain, a desert,
rocks, a beach, a river, a lake, snow, the sky, clouds, the night, a sunset, fire, smoke, a room, a kitchen,
a bathroom, a bedroom, a living room, an office, a classroom, a workshop, a shop, a restaurant, a stage,
a stadium, a gym, a swimming pool, a street, a road, a city, a house, a building, a church, a bridge,
a wall, a floor, a window, a door, a fence, a statue, a sign, a flag, a car, a truck, a bus, a train,
a motorcycle, a bicycle, a boat, an airplane, a tractor, a machine, a tool, a table, a chair, a sofa, a bed,
a shelf, a lamp, a box, a bag, a book, a toy, a ball, a bottle, a cup, a plate, a pan, food, fruit,
vegetables, a computer, a television, a phone, a camera, a microphone, a clock, a guitar, a piano, drums,
a violin, a trumpet, a weapon, jewellery
"""


def _split_phrases(text: str) -> list[str]:
    return [" ".join(phrase.split()) for phrase in text.split(",")]


BACKGROUND_PHRASES = {
    "audio": [*FAINT_NOISES, *_split_phrases(_AUDIO_PHRASES)],
    "visual": _split_phrases(_VISUAL_PHRASES),
}
