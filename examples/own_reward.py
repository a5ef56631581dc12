"""Teach a model to answer briefly, with a reward of your own.

python -m examples.own_reward
"""

import art_unsloth as au

THINGS = ["rain", "bread", "a violin", "the moon", "a bicycle", "honey", "a bridge", "snow"]
ASKS = ["What is {}?", "Describe {}.", "Tell me about {}.", "Explain {} to a child."]


@au.reward
def brief(rollout):
    """Higher for shorter, but a reply has to name its topic: saying nothing earns nothing."""
    topic = rollout.task.info["topic"].split()[-1]
    if topic not in rollout.text.lower():
        return au.Score(0, f"does not mention {topic}")
    return 1 / (1 + len(rollout.text) / 80)


def main(config="smol-demo"):
    tasks = [au.Task(ask.format(each), info={"topic": each}) for each in THINGS for ask in ASKS]
    return au.train(config, tasks=tasks, rewards=[brief])


if __name__ == "__main__":
    print(main().summary["eval"])
