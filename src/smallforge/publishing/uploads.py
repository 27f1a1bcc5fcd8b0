"""Uploading a run to the Hugging Face Hub."""

import json
import os
import re
import shutil
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import HfApi

from smallforge.publishing.card import model_card
from smallforge.runs.checkpoints import list_checkpoints
from smallforge.runs.folder import RunFolder
from smallforge.runs.log import read_rows
from smallforge.system.console import log
from smallforge.system.downloads import REPOSITORY, hub_token
from smallforge.system.errors import InputError, SmallforgeError, first_line
from smallforge.system.files import PARTIAL, remove
from smallforge.training.loop import Callback, Loop

_WRITTEN = re.compile(
    r"settings\.yaml|run\.json|model\.py|code/.+\.py"
    r"|(target/)?(tokenizer(_config)?\.json|sentencepiece\.model)"
    r"|(best|final|base|epoch-\d+)/model\.safetensors|probes/(needle|recall|length)\.json"
    r"|checkpoints/step-\d+/(model|training|shard-\d+)\.safetensors"
)
"""The files that smallforge writes. Whatever else lies in a run folder stays there."""


class Destination:
    def __init__(self, repository: str | None) -> None:
        if not repository or not REPOSITORY.fullmatch(repository):
            raise InputError("Name the repository to push to: --hf-repo OWNER/NAME.")
        self.repository, self._token = repository, hub_token()
        if not self._token:
            raise InputError(
                f"Pushing to {repository} needs a token. Set HF_TOKEN, run `hf auth login`, or add "
                "the Kaggle secret HF_TOKEN. To train without pushing: --set output.push=false."
            )

    def upload(self, staged: Path) -> None:
        """Send a folder that `stage` made, and remove it."""
        api = HfApi(token=self._token)
        try:
            api.create_repo(self.repository, private=True, exist_ok=True)
            api.upload_folder(
                repo_id=self.repository,
                folder_path=staged,
                delete_patterns="checkpoints/*",
                commit_message="Upload from smallforge",
            )
        except Exception as error:  # the client has a dozen unrelated ways to fail
            cause = first_line(error).replace(self._token or "", "...")
            raise SmallforgeError(f"The upload to {self.repository} failed: {cause}") from None
        finally:
            remove(staged)


def stage(folder: RunFolder) -> Path:
    """The run as it is now, with its newest checkpoint. Links keep files that training replaces."""
    staged = folder.path / f"{PARTIAL}{uuid.uuid4().hex}"
    files = [*folder.path.glob("*"), *folder.path.glob("*/*")]
    files += folder.sources.glob("*/**/*.py")
    files += [file for newest in list_checkpoints(folder)[-1:] for file in newest.iterdir()]
    for file in files:
        name = file.relative_to(folder.path)
        is_real = Path(os.path.realpath(file)) == folder.path.resolve() / name
        if not (_WRITTEN.fullmatch(name.as_posix()) and is_real):
            continue
        (copy := staged / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(file, copy)
        except OSError:  # a file system without links, such as a mounted drive
            shutil.copyfile(file, copy)
    rows = "".join(json.dumps(row) + "\n" for row in read_rows(folder.log_file))
    (staged / folder.log_file.name).write_text(rows, encoding="utf-8")
    (staged / "README.md").write_text(model_card(folder), encoding="utf-8")
    return staged


class Uploads(Callback):
    """Sends each new best and each epoch's weights while training goes on, and the final model."""

    def __init__(self, folder: RunFolder, destination: Destination) -> None:
        self.folder, self.destination = folder, destination
        self.worker = ThreadPoolExecutor(1)
        self.sending: Future[None] | None = None
        self.due = False

    def on_step(self, loop: Loop) -> None:
        self.due |= bool(loop.row.get("best")) or (
            loop.settings.output.save_epochs and loop.epoch_ended
        )
        if self.due and not loop.done and (self.sending is None or self.sending.done()):
            self.sending, self.due = self.worker.submit(self._send, stage(self.folder)), False

    def on_end(self, loop: Loop) -> None:
        self.worker.shutdown()
        self._send(stage(self.folder))

    def _send(self, staged: Path) -> None:
        try:
            self.destination.upload(staged)
        except SmallforgeError as error:
            log.warning("%s The run is safe on disk, and `smallforge push` tries again.", error)
