"""A project that the first release trained in `/old/project`. Never write its archive again.

- `grpo.yaml`, `lora.yaml` and `ppo.yaml` have their runs in `runs/`, at step 2. `expected/` has
  the weights that the release gave in an unbroken run of 4 steps.
- `serve.yaml` is at step 1, and `expected/` has the weights after a restart and step 2.
- `library/params.yaml` is at step 2, and `expected/` has the library of an unbroken run of 6.

`runs/serve/feedback.db` has five completions: two trained, two rated and waiting, and one unrated.
The library's model is `tests/support/pupil.py`.
"""

import tarfile
from pathlib import Path


def released_project(folder):
    with tarfile.open(Path(__file__).with_suffix(".tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder
