"""A workspace's shell. Each command gets a new bash, with the state that the last one printed.

One lasting bash would lose that state to `exit`, `set -e` or a time limit, and hang on an open
quote. The state is kept outside, so a full disk does not lose it either.
"""

import shlex
import string
from dataclasses import dataclass

from agentic_rl.tools.sandbox import SandboxLimits
from agentic_rl.tools.tool import ToolError
from agentic_rl.tools.workspaces.jobs import Job, Outcome

_STATE_MIB = 1
_VARIABLES = " ".join(f'"${{!{first}@}}"' for first in string.ascii_letters + "_")
_OWN_VARIABLES = (
    "_|__shell_*|BASH|BASHOPTS|BASHPID|BASH_*|COMP_WORDBREAKS|DIRSTACK|EPOCHREALTIME|EPOCHSECONDS|"
    "EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|"
    "SRANDOM|UID"
)
# It reads the state and the command, and prints the new state as its error stream. It uses only
# builtins, so it needs no process. On one line, it leaves the command its own line numbers.
_SCRIPT = f"""
unset __shell_script;
LC_ALL=C IFS= read -rd '' __shell_state; LC_ALL=C IFS= read -rd '' __shell_command;
exec {{__shell_out}}>&2 2>&1 </dev/null;
__shell_each() {{
  for __shell_name in {_VARIABLES}; do
    case $__shell_name in {_OWN_VARIABLES}) ;; *) builtin "$@" "$__shell_name";; esac;
  done;
}};
__shell_save() {{
  set +euvx;
  builtin printf 'cd -- %q\\n__shell_each unset\\n' "$PWD";
  __shell_each declare -p; umask -p; shopt -p; declare -f; alias -p; builtin printf '\\0';
}};
shopt -s expand_aliases; eval "$__shell_state";
trap '{{ __shell_save; }} 2>/dev/null >&$__shell_out' EXIT;
eval "$__shell_command";
{{ __shell_status=$?; __shell_save; }} 2>/dev/null >&$__shell_out;
exit $__shell_status
""".replace("\n", " ")


@dataclass(frozen=True)
class ShellResult:
    output: str  # with the errors, and without its middle if it is too long
    status: int | None  # None if the command ran out of time
    notes: tuple[str, ...] = ()  # how it ended, unless that was well

    def __str__(self) -> str:
        lines = [self.output.rstrip(), *(f"[{note}]" for note in self.notes)]
        return "\n".join(filter(None, lines)) or "[it printed nothing]"


class Shell:
    def __init__(self, directory: str, limits: SandboxLimits) -> None:
        self._limits = limits
        self._home = f"cd -- {shlex.quote(directory)}\n".encode()  # if its own folder has gone
        self._state = b""

    def job(self, command: str, time_s: float) -> Job:
        if "\0" in command:
            raise ToolError("a command cannot hold a null character")
        stdin = b"%s%s\0%s\0" % (self._home, self._state, command.encode(errors="replace"))
        each_end = 4 * self._limits.output_chars  # a character has up to 4 bytes
        return Job(
            "shell",
            ["bash", "-c", 'eval "$__shell_script"'],  # or `ps` would show it all
            time_s,
            stdin,
            env={"__shell_script": _SCRIPT},
            output_bytes=(each_end, each_end),
            error_bytes=(_STATE_MIB * 2**20, 0),
        )

    def result(self, job: Job, outcome: Outcome) -> ShellResult:
        """Takes over the state that the job left, and words its outcome."""
        state, is_whole, _ = outcome.errors.kept.partition(b"\0")
        if is_whole:
            self._state = state
        notes = {
            f"stopped after {job.time_s:g} s": outcome.status is None,
            f"ended with status {outcome.status}": outcome.status,
            "too many processes were left running, so all were ended": outcome.ended_background,
            f"the shell's variables were not kept, as they exceed {_STATE_MIB} MiB": (
                outcome.errors.is_cut and not is_whole
            ),
        }
        text, most = outcome.output.text, self._limits.output_chars
        if len(text) > most:
            start, end = text[: most // 2], text[most // 2 - most :]
            text = f"{start}\n[the middle is cut, to leave {most} characters]\n{end}"
        return ShellResult(text, outcome.status, tuple(note for note in notes if notes[note]))
