"""Counting a letter in a few words. Models see tokens, so they fail until they spell it out."""

import random

from art_unsloth.types import Task

_WORDS = """
    address afternoon alligator aluminium ambassador appearance assessment balloon banana
    barbarian baseball beekeeper blackberry bookkeeper broccoli bubble butterfly calendar
    caterpillar cinnamon classroom coconut coffee committee cucumber dandelion difference
    dinosaur elephant engineer excellent experience football giraffe grasshopper hippopotamus
    independent inspiration kangaroo lollipop mathematics millennium mirror mozzarella necessary
    newspaper occurrence parallel pepperoni pineapple possession raspberry referee restaurant
    scissors sleeveless strawberry successful sunflower telescope tomorrow umbrella watermelon
""".split()  # noqa: SIM905


def draw(rng: random.Random) -> Task:
    phrase = " ".join(rng.sample(_WORDS, rng.randint(2, 3)))
    letter = rng.choice(phrase.replace(" ", ""))
    return Task(
        f'How many times does the letter "{letter}" appear in "{phrase}"? '
        'Count word by word, then end with "Answer:" and the number.',
        answer=str(phrase.count(letter)),
    )
