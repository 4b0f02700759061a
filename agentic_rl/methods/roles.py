"""Refusing roles that only an episode shows, as the config need not list them."""

from agentic_rl.core.episode import POLICY, Group
from agentic_rl.errors import UserError


def check_roles(group: Group, method: str, *, takes_roles: bool) -> None:
    named = {role for e in group.graded for role in (*e.roles, *e.role_rewards)} - {POLICY}
    if named and not takes_roles:
        raise UserError(
            f"{method} learns from one conversation, so it takes no roles, and the agent named "
            f"{min(named)}"
        )
    if added := {name for episode in group.graded for name in episode.reward_parts} & named:
        raise UserError(
            f"an episode never named the role {min(added)}, so its roles' rewards were added up "
            "as parts of one; list that role in roles.played_by"
        )
