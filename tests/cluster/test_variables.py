import pytest

from agentic_rl.cluster.variables import sent_variables
from agentic_rl.errors import UserError
from agentic_rl.runtime.redaction import SECRETS


def test_only_the_named_variables_are_sent(monkeypatch):
    for name, value in {"ACME": "made-up-1", "OTHER_API_KEY": "made-up-2", SECRETS: "ACME"}.items():
        monkeypatch.setenv(name, value)
    assert sent_variables(["ACME"]) == {"ACME": "made-up-1", SECRETS: "ACME"}
    with pytest.raises(UserError, match="send_variables: NEVER_SET is not set"):
        sent_variables(["ACME", "NEVER_SET"])
