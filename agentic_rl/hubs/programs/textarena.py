"""Playing a TextArena game for one player."""

import difflib
import hashlib
import re
from collections.abc import Sized
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

from agentic_rl.hubs.programs.serving import Host, RefusedError, seed_globals, serve_forked

_MOST_FORFEIT_MOVES = 10
_WORD_LIST_SIZE = 1000  # what has more items than this is a game's stock, not its state
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def serve(host: Host) -> None:
    if (name := host.config["env"]) not in ENV_REGISTRY:
        close = difflib.get_close_matches(name, ENV_REGISTRY, cutoff=0)
        raise RefusedError(f"TextArena has no such game; the nearest: {', '.join(close)}")
    seed_globals(0)
    game = _Game(textarena.make(name, **host.config["options"]))  # once, as it may take seconds
    host.ready()
    serve_forked(host, {own: getattr(game, own) for own in ("key", "reset", "step", "forfeit")})


class _Game:
    def __init__(self, env: Any) -> None:
        self._env = self._bare = env
        while isinstance(self._bare, textarena.Wrapper):
            self._bare = self._bare.env

    def key(self, seed: int) -> str:
        """A digest of how a game starts, with what it hides. Many seeds may give one game."""
        told = self.reset(seed)
        own = {
            name: value
            for name, value in vars(self._bare).items()
            if not (isinstance(value, Sized) and len(value) > _WORD_LIST_SIZE)
        }
        start = _ADDRESS.sub("", repr((told, self._bare.state.game_state, own)))
        return hashlib.sha256(start.encode()).hexdigest()

    def reset(self, seed: int) -> str:
        seed_globals(seed)
        try:
            self._env.reset(num_players=1, seed=seed)
        except (AssertionError, ValueError) as error:
            if "player" not in str(error).lower():
                raise
            raise RefusedError(f"only games for one player can be played ({error})") from error
        return self._news()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, bool]]:
        """Returns what Gymnasium's `step` does."""
        is_over, _ = self._env.step(action=action)
        if not is_over:
            return self._news(), 0.0, False, False, {}
        rewards, info = self._env.close()
        if isinstance(rewards[0], str):
            raise RefusedError(f"the game's reward is no number, but {rewards[0]!r:.200}")
        return "", float(rewards[0]), True, False, {"invalid_move": bool(info[0]["invalid_move"])}

    def forfeit(self) -> float:
        """Returns what the game gives a player who stops making moves, often for its progress."""
        for _ in range(_MOST_FORFEIT_MOVES):
            _, reward, is_over, _, _ = self.step("")
            if is_over:
                return reward
        return 0.0

    def _news(self) -> str:
        """Only the new messages. TextArena's wrappers would repeat the whole game in each turn."""
        _, messages = self._bare.get_observation()
        own = textarena.ObservationType.PLAYER_ACTION
        # Some games, such as Countdown, echo a move with the player's number as its text.
        texts = (text for _, text, kind in messages if kind != own and isinstance(text, str))
        return "\n".join(texts) or "It is your turn."
