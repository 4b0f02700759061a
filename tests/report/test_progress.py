import io
import subprocess
import sys
from subprocess import PIPE

from rich.console import Console

from agentic_rl.report.progress import ConsoleProgress

METRICS = {"reward/mean": 0.25, "episodes/failed": 2, "time/step": 30.0}


def shown(monkeypatch, terminal):
    clock = iter([100.0, 130.0])
    monkeypatch.setattr("agentic_rl.report.progress.monotonic", lambda: next(clock))
    output = io.StringIO()
    with ConsoleProgress(
        5, 0, Console(file=output, force_terminal=terminal, width=100)
    ) as progress:
        progress.phase("rollout")
        progress.step_done(1, METRICS)
        progress.phase("train")
        progress.print("warning: [bold]text[/bold] :smile:")
    return output.getvalue()


def test_plain_lines_off_a_terminal(monkeypatch):
    assert shown(monkeypatch, terminal=False).splitlines() == [
        "step 1/5  reward 0.250  failed 2  30.0 s  0:02:00 left",
        "warning: [bold]text[/bold] :smile:",
    ]


def test_a_terminal_also_shows_the_phase(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    bar = [line for line in shown(monkeypatch, terminal=True).splitlines() if "━" in line][-1]
    assert all(part in bar for part in ("train", "1/5", "reward 0.250", "0:02:00 left"))


def test_the_run_outlives_the_reader_of_its_output():
    script = (
        "import sys; from agentic_rl.report.progress import ConsoleProgress as P; input(); "
        "P(1, 0).print('saving'); print('saved', flush=True); sys.exit(5)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE) as run:
        run.stdout.close()
        run.stdin.write(b"\n")
    assert run.returncode == 5
