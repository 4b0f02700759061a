#!/usr/bin/env python
"""PPO and SAC beside Stable-Baselines3, with equal settings and cores, on Pendulum.

Needs `pip install stable-baselines3`. Both sides get each thread count in turn, and the faster one
counts. Times leave out start-up and evaluations. With --recipes, it runs those over seeds instead.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECIPES = Path(__file__).parents[1] / "configs/embodied"
TARGETS = {"pendulum_ppo": -200, "pendulum_sac": -200, "cartpole": 475}
EVALUATIONS = 12
# Stable-Baselines3's own networks and minibatches. A step is `count * decisions` transitions.
SETTINGS = {
    "ppo": {"count": 4, "decisions": 1024, "steps": 24, "width": 64, "batch": 64, "gamma": 0.9},
    "sac": {"count": 4, "decisions": 25, "steps": 72, "width": 256, "batch": 256, "gamma": 0.99},
}
LR = 1e-3
Curve = list[tuple[int, float, float | None]]  # simulator steps, seconds, and any held-out return


def train(config: Path, overrides: list[str], threads: int) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "agentic_rl", "--config-path", config, *overrides]
        command += [f"run.dir={folder}", "cluster.device=cpu"]
        variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
        subprocess.run(command, env=variables, check=True, stdout=subprocess.DEVNULL)
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()[1:])
    curve, seconds = [], 0.0
    for row in rows:
        seconds += row["time/step"]
        curve.append((row["env/steps"], seconds, row.get("eval/reward")))
    return curve


def ours(method: str, steps: int, seed: int, threads: int) -> Curve:
    keys = SETTINGS[method]
    config = {
        "env": {
            "id": "Pendulum-v1",
            "count": keys["count"],
            "decisions_per_step": keys["decisions"],
        },
        "policy": {"hidden": [keys["width"]] * 2, "normalize": False},
        "algorithm": {"name": method, "minibatch_size": keys["batch"], "gamma": keys["gamma"]},
        "trainer": {"lr": LR},
        "run": {"steps": steps, "seed": seed, "eval_every": max(1, steps // EVALUATIONS)},
    }
    # Our actions run from -1 to 1 and Pendulum's from -2 to 2, so this is their initial noise.
    own = (
        ["policy.log_std=-0.693"]
        if method == "ppo"
        else ["trainer.max_grad_norm=null", "algorithm.warmup_steps=1"]
    )
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(config, file)
        file.flush()
        return train(Path(file.name), own, threads)


def theirs(method: str, steps: int, seed: int, threads: int) -> Curve:
    import torch
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads)
    keys = SETTINGS[method]
    size, env = keys["count"] * keys["decisions"], make_vec_env("Pendulum-v1", keys["count"])
    shared = {
        "learning_rate": LR,
        "batch_size": keys["batch"],
        "gamma": keys["gamma"],
        "seed": seed,
    }
    shared |= {"policy_kwargs": {"net_arch": [keys["width"]] * 2}, "device": "cpu"}
    if method == "ppo":
        model = PPO("MlpPolicy", env, n_steps=keys["decisions"], **shared)
    else:
        rounds = {"train_freq": keys["decisions"], "gradient_steps": size, "learning_starts": size}
        model = SAC("MlpPolicy", env, **rounds, **shared)
    curve, seconds, every = [], 0.0, max(1, steps // EVALUATIONS)
    for step in range(1, steps + 1):
        started = time.perf_counter()
        model.learn(size, reset_num_timesteps=step == 1)
        seconds += time.perf_counter() - started
        is_due = step % every == 0 or step == steps
        curve.append((model.num_timesteps, seconds, held_out_return(model) if is_due else None))
    return curve


def held_out_return(model: object, episodes: int = 20) -> float:
    """From the seeds of our own evaluations."""
    import gymnasium

    from agentic_rl.embodied.worker import episode_seed

    envs = gymnasium.make_vec("Pendulum-v1", episodes, vectorization_mode="sync")
    observations, _ = envs.reset(seed=[episode_seed("eval", n) for n in range(episodes)])
    total = 0.0
    for _ in range(200):
        observations, rewards, *_ = envs.step(model.predict(observations, deterministic=True)[0])
        total += rewards.mean()
    return float(total)


def speed(curve: Curve) -> float:
    """From the third step on, as the first two warm up."""
    return (curve[-1][0] - curve[1][0]) / (curve[-1][1] - curve[1][1])


def describe(curve: Curve, target: float) -> str:
    first = next((own for own in curve if own[2] is not None and own[2] >= target), None)
    reached = f"reached at {first[0]:,} steps, {first[1]:.1f} s" if first else "not reached"
    return f"{speed(curve):,.0f} steps/s; {target} {reached}; last {curve[-1][2]:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, help="of the loop, for a short trial; at least 3")
    parser.add_argument("--recipes", nargs="+", choices=TARGETS, default=[])
    flags = parser.parse_args()
    for name, seed in ((name, seed) for name in flags.recipes for seed in flags.seeds):
        curve = train(RECIPES / f"{name}.yaml", [f"run.seed={seed}"], flags.threads[0])
        print(f"{name}, seed {seed}: {describe(curve, TARGETS[name])}", flush=True)
    for method in () if flags.recipes else flags.methods:
        best = {ours: 0.0, theirs: 0.0}
        for seed, threads, side in (
            (s, t, o) for s in flags.seeds for t in flags.threads for o in best
        ):
            curve = side(method, flags.steps or SETTINGS[method]["steps"], seed, threads)
            name, best[side] = "ours" if side is ours else "SB3", max(best[side], speed(curve))
            print(
                f"{method}, {name}, seed {seed}, {threads} thread(s): {describe(curve, -200)}",
                flush=True,
            )
        print(f"{method}: {best[ours] / best[theirs]:.2f} times SB3's steps a second")


if __name__ == "__main__":
    main()
