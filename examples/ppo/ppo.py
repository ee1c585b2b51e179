"""Proximal policy optimisation (Schulman et al., 2017) on Gymnasium's CartPole. In this folder:

trainer-train --config-dir conf experiment=cartpole
"""

import itertools
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn


def seeds(first: int, count: int) -> range:
    """The data set. Each of its samples is the seed of one episode."""
    return range(first, first + count)


class ActorCritic(nn.Module):
    def __init__(self, observations: int, actions: int, width: int) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(observations, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
            )
            for outputs in (actions, 1)
        )

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(states).log_softmax(-1), self.critic(states).squeeze(-1)  # (B, actions), (B,)


@dataclass
class Ppo:
    environment: str
    discount: float
    gae_lambda: float
    clip: float
    value_weight: float

    def rollout(self, model: nn.Module, batch: Tensor, context: Any) -> tuple[list[dict], dict]:
        """Plays one episode for each seed, side by side. An evaluation takes the likeliest actions."""
        games = gymnasium.make_vec(self.environment, len(batch), vectorization_mode="sync")
        longest = gymnasium.spec(self.environment).max_episode_steps
        dice = context.rand(longest)  # (B, longest): the same for an episode however the rollout is split
        states, is_running, steps = games.reset(seed=batch.tolist())[0], np.ones(len(batch), bool), []
        while True:
            scores, values = model(torch.as_tensor(states, device=batch.device))
            steps.append({"state": states, "value": values.cpu().numpy(), "is_running": is_running})
            if not is_running.any():
                break
            drawn = (dice[:, len(steps) - 1, None] > scores.exp().cumsum(-1)[:, :-1]).sum(-1)
            actions = drawn if context.training else scores.argmax(-1)  # (B,)
            states, rewards, has_failed, is_out_of_time, _ = games.step(actions.cpu().numpy())
            steps[-1] |= {"action": actions.cpu().numpy(), "reward": rewards, "has_failed": has_failed}
            steps[-1]["score"] = scores.gather(1, actions[:, None])[:, 0].cpu().numpy()
            is_running = is_running & ~(has_failed | is_out_of_time)
        games.close()
        total = sum(step["reward"] @ step["is_running"] for step in steps[:-1])
        samples = [sample for game in range(len(batch)) for sample in self._samples(steps, game) if context.training]
        return samples, {"return": (total, len(batch))}

    def _samples(self, steps: list[dict], game: int) -> list[dict]:
        """The steps of one episode, with generalised advantage estimates (Schulman et al., 2016).

        Rewards are scaled so that values stay below 1, which a small network learns much sooner.
        """
        samples, advantage = [], 0.0
        for now, then in reversed(list(itertools.pairwise(steps))):
            if now["is_running"][game]:
                later = 0.0 if now["has_failed"][game] else self.discount * then["value"][game]
                surprise = (1 - self.discount) * now["reward"][game] + later - now["value"][game]
                advantage = surprise + self.discount * self.gae_lambda * advantage
                sample = {name: now[name][game] for name in ("state", "action", "score")}
                samples.append(sample | {"advantage": advantage, "target": np.float32(advantage + now["value"][game])})
        return samples

    def prepare(self, samples: list[dict]) -> list[dict]:
        """Normalises the advantages over the whole rollout, and not in each micro-batch."""
        advantages = np.array([sample["advantage"] for sample in samples])
        advantages = ((advantages - advantages.mean()) / (advantages.std() + 1e-8)).astype(np.float32)
        return [sample | {"advantage": value} for sample, value in zip(samples, advantages, strict=True)]

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, int, dict]:
        scores, values = model(batch["state"])
        ratio = (scores.gather(1, batch["action"][:, None])[:, 0] - batch["score"]).exp()  # (B,)
        clipped = ratio.clamp(1 - self.clip, 1 + self.clip)
        gain = torch.minimum(ratio * batch["advantage"], clipped * batch["advantage"]).sum()
        error = (values - batch["target"]).square().sum()
        return self.value_weight * error - gain, len(ratio), {"clipped": (ratio != clipped).sum()}
