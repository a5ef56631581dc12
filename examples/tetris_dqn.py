"""DQN learns which of four Tetris experts to follow, with and without a teacher.

    python -m examples.tetris_dqn                                  # a scripted teacher
    python -m examples.tetris_dqn --teacher gguf --model MODEL.gguf

It prints and plots the true return, in lines cleared, beside random choice and each expert alone.
"""

import argparse
import statistics

import gymnasium
import numpy as np

from art_unsloth.extras import install_command
from art_unsloth.games.tetris.experts import AIMS
from art_unsloth.teacher import LLMRewardConfig, LLMRewardWrapper

try:
    from matplotlib.figure import Figure
    from stable_baselines3 import DQN
except ModuleNotFoundError as missing:
    raise SystemExit(f"{missing}. Run `{install_command('examples')}`.") from None

EXPERTS = list(AIMS)
HELD_OUT = range(10**6, 10**6 + 20)  # the seeds of the games that are scored


def tetris():
    return gymnasium.make("ArtUnsloth/Tetris-v0", actions="experts")


def features(observation):
    """What each expert's placement would do, beside the others', and how high the stack is."""
    proposals = observation["proposals"]
    differences = np.tanh((proposals - proposals.mean(axis=0)) / 2)
    return np.append(differences, observation["board"].any(axis=1).mean()).astype(np.float32)


def favouring(expert):
    """A teacher with a known opinion."""
    return lambda _observation, action, _info: {
        "score": 1 if EXPERTS[action] == expert else -1,
        "next_action": EXPERTS.index(expert),
    }


def against_holes():
    """A teacher that knows one thing about the game."""
    return lambda _observation, _action, info: {"score": max(-1, 1 - info["holes"] / 4)}


def play(choose):
    """The mean return with no teacher, and how often each expert was followed."""
    game, returns, actions = tetris(), [], []
    for seed in HELD_OUT:
        (observation, info), is_over = game.reset(seed=seed), False
        while not is_over:
            actions.append(int(choose(observation)))
            observation, _, *endings, info = game.step(actions[-1])
            is_over = any(endings)
        returns.append(info["lines"])
    return statistics.fmean(returns), np.bincount(actions, minlength=4) / len(actions)


def train(game, seed, steps, rounds=4):
    """The result of `play` after each round. The teacher sees the board, and DQN only features."""
    space = gymnasium.spaces.Box(-1, 1, features(game.observation_space.sample()).shape)
    agent = DQN(
        "MlpPolicy",
        gymnasium.wrappers.TransformObservation(game, features, space),
        learning_rate=1e-3,
        batch_size=64,
        gamma=0.9,
        target_update_interval=250,
        exploration_fraction=0.3,
        seed=seed,
        device="cpu",
    )
    results = []

    def score_now_and_then(*_):
        if agent.num_timesteps % (steps // rounds) == 0:
            results.append(play(lambda seen: agent.predict(features(seen), deterministic=True)[0]))
        return True

    agent.learn(steps, callback=score_now_and_then)
    game.close()
    return results[:rounds]


def with_teacher(arguments):
    if arguments.teacher == "script":
        script = favouring(arguments.favour) if arguments.favour else against_holes()
        cfg = LLMRewardConfig(enabled=True, alpha=arguments.alpha, call_every=arguments.call_every)
        return LLMRewardWrapper(tetris(), cfg, script)
    field = {"gguf": "model_path", "qwen2_5_vl": "vlm_model_dir", "openai": "model"}
    cfg = LLMRewardConfig(
        enabled=True,
        backend=arguments.teacher,
        alpha=arguments.alpha,
        call_every=arguments.call_every,
        base_url=arguments.base_url,
        **({field[arguments.teacher]: arguments.model} if arguments.model else {}),
    )
    return LLMRewardWrapper(tetris(), cfg)


def main(command_line=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--teacher", choices=["script", "gguf", "qwen2_5_vl", "openai"], default="script"
    )
    parser.add_argument("--model", help="a GGUF file, a vision model, or a name at --base-url")
    parser.add_argument("--base-url")
    parser.add_argument("--favour", choices=EXPERTS, help="the script praises only this expert")
    parser.add_argument("--alpha", type=float, default=LLMRewardConfig.alpha)
    parser.add_argument("--call-every", type=int, default=LLMRewardConfig.call_every)
    parser.add_argument("--steps", type=int, default=12000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", default="tetris_dqn.png")
    arguments = parser.parse_args(command_line)
    with_teacher(arguments).close()  # a missing model is reported before any training

    axes = Figure(figsize=(8, 5), layout="constrained").subplots()
    rng = np.random.default_rng(0)
    fixed = {"random choice": lambda _: rng.integers(4)}
    fixed |= {f"always {name}": lambda _, n=n: n for n, name in enumerate(EXPERTS)}
    for number, (name, choose) in enumerate(fixed.items()):
        lines, _ = play(choose)
        print(f"{name:32}{lines:6.1f} lines", flush=True)
        axes.axhline(lines, color=f"C{number + 2}", linestyle="--", linewidth=1, label=name)
    sides = {"DQN": tetris, "DQN with the teacher": lambda: with_teacher(arguments)}
    for number, (name, make) in enumerate(sides.items()):
        for seed in range(arguments.seeds):
            curve, shares = zip(*train(make(), seed, arguments.steps), strict=True)
            followed = ", ".join(f"{e} {x:.0%}" for e, x in zip(EXPERTS, shares[-1], strict=True))
            print(f"{f'{name}, seed {seed}':32}{curve[-1]:6.1f} lines  ({followed})", flush=True)
            steps = np.linspace(0, arguments.steps, len(curve) + 1)[1:]
            axes.plot(steps, curve, f"C{number}o-", label=None if seed else name)
    axes.set(
        xlabel="training steps", ylabel=f"lines cleared, mean of {len(HELD_OUT)} held-out games"
    )
    axes.figure.legend(loc="outside right upper")
    axes.figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
