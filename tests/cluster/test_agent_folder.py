from zipfile import ZipFile

import pytest
from ray._private.runtime_env.packaging import _zip_files

from agentic_rl.cluster.agent_folder import excludes

SECRET = "made-up-4f9a7c21"
RUN = "versions:\n  run_format: 1\n"
NEEDED = {
    "agent.py": f"KEY = '{SECRET}'",
    "secrets.py": "",
    "prompts/system.txt": "",
    "data/corpus.jsonl": "{}",
    "data/runs/1.log": "",
    "secret_words.json": "[]",
    "tool/config.yaml": "port: 1",
    "tool/ca.pem": "-----BEGIN CERTIFICATE-----",
}
PRIVATE = {
    ".env": "",
    "tool/.env.local": "",
    "prod.env": "",
    ".aws/credentials": "",
    "tool/secrets.yaml": "",
    "credentials.json": "",
    "tool/tls.key": "",
    "deploy [1]*": "-----BEGIN OPENSSH PRIVATE KEY-----",
    "start.sh": f"export SEARCH_API_KEY={SECRET}",
    "results/old one/config.yaml": RUN,
    "results/old one/episodes/step_000001.jsonl": "",
    "runs/evaluated/scores.json": "",
    "now/episodes/step_000001.jsonl": "",
    "env/pyvenv.cfg": "",
    "train.log": "",
    "model/model.safetensors": "",
    "ignored/a.txt": "",
    ".gitignore": "ignored",
}


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """The files that Ray itself packs."""
    monkeypatch.setenv("SEARCH_API_KEY", SECRET)

    def pack(files, run_dir, *anyway):
        folder = tmp_path / ".hidden/project"
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        left_out = excludes(folder, folder / run_dir, anyway)
        _zip_files(str(folder), left_out, str(tmp_path / "sent.zip"), include_gitignore=True)
        with ZipFile(tmp_path / "sent.zip") as package:
            return {name for name in package.namelist() if not name.endswith("/")}

    return pack


def test_code_and_data_are_sent_and_keys_and_runs_are_not(sent, warnings):
    assert sent(NEEDED | PRIVATE, "now") == NEEDED.keys()
    assert "start.sh holds a key, so it is not sent" in "".join(warnings)


def test_a_file_that_is_asked_for_is_sent(sent):
    asked = ["tool/.env.local", "start.sh", "*.safetensors", ".aws"]
    more = {"tool/.env.local", "start.sh", "model/model.safetensors", ".aws/credentials"}
    assert sent(NEEDED | PRIVATE, "now", *asked) == NEEDED.keys() | more


def test_rays_own_folder_is_never_sent(sent):
    session = {f"tmp/ray/session_2027_1/{name}/a": "" for name in ("sockets", "runtime_resources")}
    own = {"tmp/notes.txt": "", "session_notes/a.txt": ""}
    assert sent(NEEDED | session | own, "now", "tmp") == NEEDED.keys() | own.keys()


def test_a_run_in_the_agents_own_folder_keeps_its_records(sent):
    records = {"config.yaml": RUN, "episodes/step_000001.jsonl": "", "feedback.db": ""}
    assert sent(NEEDED | records, ".") == NEEDED.keys()
