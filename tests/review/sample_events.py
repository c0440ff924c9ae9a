from avvp_zoo.inference.result import Event

MARKUP = '</script><img src=x onerror="document.title=1"> $x$ \'[red]'
CLASSES = ["Dog", "Rain", MARKUP]
EVENTS = [
    Event("Dog", "audio", 0, 2, 0.9),
    Event("Rain", "audio", 4, 6, 0.6),
    Event(MARKUP, "visual", 7, 9, 0.7),
]
