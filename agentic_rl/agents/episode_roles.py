"""The roles of one episode. Each has a dialogue of its own with the model that plays it."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from agentic_rl.agents.dialogue import ChatModel, Dialogue, Recording
from agentic_rl.agents.roles_config import RolesConfig
from agentic_rl.core.episode import POLICY, Message, Turn
from agentic_rl.core.splicing import self_contained
from agentic_rl.runtime.seeds import derive_seed


@dataclass(frozen=True)
class OtherModels:
    """The models beside the policy, by name, and which roles they play."""

    config: RolesConfig = field(default_factory=RolesConfig)
    models: Mapping[str, ChatModel] = field(default_factory=dict)


class EpisodeRoles:
    """One episode's dialogues, one for each role.

    No turn continues another role's, so the ids of two tokenizers never meet in a prompt.
    """

    def __init__(self, policy: ChatModel, others: OtherModels, seed: int, group: int) -> None:
        self._models, self.config = {POLICY: policy, **others.models}, others.config
        self._seed, self._group = seed, group
        self.main = policy.dialogue(seed, group)  # its recording times the episode
        self._dialogues = {POLICY: self.main}
        self._lock = threading.Lock()  # the gateway's thread names roles too

    def dialogue(self, role: str) -> Dialogue:
        try:
            model = self._models[self.config.model_of(role)]
        except ValueError as error:  # the episode fails, even if the agent goes on
            self.main.recording.outage = self.main.recording.outage or error
            raise
        with self._lock:
            if role not in self._dialogues:
                dialogue = model.dialogue(derive_seed(self._seed, "role", role), self._group)
                dialogue.recording.waiting = self.main.recording.waiting
                self._dialogues[role] = dialogue
            return self._dialogues[role]

    def trains(self, role: str) -> bool:
        return self.config.trains(self.config.model_of(role))

    @property
    def recordings(self) -> dict[str, Recording]:
        """Each role's recording: the policy's first, and the others as they were first named."""
        with self._lock:
            return {role: dialogue.recording for role, dialogue in self._dialogues.items()}

    @property
    def named(self) -> set[str]:
        """The roles that the config or the agent has named."""
        return self.config.listed.keys() | (self.recordings.keys() - {POLICY})

    def turns(self) -> list[Turn]:
        """Role after role, so that the timing of concurrent roles does not change the order."""
        (_, main), *others = self.recordings.items()
        turns = main.turns
        for role, recording in others:
            first, model = len(turns), self.config.model_of(role)
            for turn in recording.turns:
                parent = None if turn.parent is None else first + turn.parent
                own = replace(turn, parent=parent, role=role, model=model)
                turns.append(own if self.config.trains(model) else _untrained(own))
        return self_contained(turns) if others else turns

    def messages(self, turns: list[Turn]) -> list[Message]:
        """The conversation of the first role that is trained, or else of the first."""
        first = max(turns, key=lambda turn: turn.train, default=None)
        return self.recordings[first.role if first else POLICY].messages

    def counts(self) -> dict[str, float]:
        """Our own counts over all the roles, and over them what the agent has logged."""
        total: Counter[str] = Counter()
        for recording in self.recordings.values():
            total.update(recording.own_counts)
        return {**total, **self.main.recording.logged}

    @property
    def full(self) -> set[str]:
        """The roles whose contexts filled, with no role's reply since: the agent did not go on."""
        recordings = self.recordings
        latest = max(recording.replied_at for recording in recordings.values())
        return {role for role, own in recordings.items() if own.is_full and own.filled_at > latest}

    def blamed(self, turns: list[Turn]) -> list[Turn]:
        """Returns an overflow's turns, in which only the roles whose contexts filled are trained.

        If none of those is trained, the others wrote what did not fit, and all are.
        """
        full = self.full
        if not any(turn.train and turn.role in full for turn in turns):
            return turns
        return [turn if turn.role in full else replace(turn, train=False) for turn in turns]


def _untrained(turn: Turn) -> Turn:
    """A frozen model's weights have no version, so they are never stale."""
    return replace(turn, train=False, version=None, version_changes=())
