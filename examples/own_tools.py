"""Teach a model to look prices up, with plain functions as its tools.

python -m examples.own_tools
"""

import art_unsloth as au

PRICES = {"kettle": 34, "lamp": 27, "rake": 18, "tent": 149, "torch": 12, "chair": 85}


def price_of(item: str) -> int:
    """Look up what one item costs.

    Args:
        item: Its name, such as "lamp".
    """
    if item not in PRICES:  # the model is shown the error, and can try again
        raise ValueError(f"we sell {', '.join(PRICES)}")
    return PRICES[item]


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


def main(config="qwen-test"):
    tasks = [
        au.Task(f"What do {count} of the item '{item}' cost?", answer=count * price)
        for item, price in PRICES.items()
        for count in range(11, 60)
    ]
    return au.train(config, tasks=tasks, tools=[price_of, multiply])


if __name__ == "__main__":
    print(main().summary["eval"])
