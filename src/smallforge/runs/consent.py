"""A stored run sends nothing anywhere without the word of the user at hand.

When a user starts a run, where it may send is signed for that folder. The keys are a secret of this
account and, so that a run on a mounted drive outlives its machine, the user's Hub token. A folder
from elsewhere cannot carry such a signature.
"""

import hmac
import json
import os
import secrets
from contextlib import suppress

from filelock import FileLock

from smallforge.config.layering import NO_SENDING
from smallforge.config.request import Flat
from smallforge.config.settings import Settings
from smallforge.runs.folder import RunFolder
from smallforge.system.console import log
from smallforge.system.disk_cache import cache_root
from smallforge.system.downloads import hub_token
from smallforge.system.files import write_text

_FILE = "consent.txt"


def _sending(settings: Settings) -> Flat:
    return {key: value for key, value in settings.flat().items() if key in NO_SENDING and value}


def _account_secret() -> str:
    file = cache_root() / "consent.key"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):  # or another process could read it half written
        with suppress(FileExistsError), open(file, "x", opener=_for_the_owner) as new:
            new.write(secrets.token_hex())
        return file.read_text()


def _for_the_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _signatures(folder: RunFolder, sending: Flat) -> set[str]:
    message = json.dumps([str(folder.path.resolve()), sending]).encode()
    keys = filter(None, (_account_secret(), hub_token()))
    return {hmac.new(key.encode(), message, "sha256").hexdigest() for key in keys}


def sign(folder: RunFolder, settings: Settings) -> None:
    if sending := _sending(settings):
        write_text(folder.path / _FILE, "\n".join(_signatures(folder, sending)))


def unconfirmed(folder: RunFolder) -> Flat:
    """The stored settings that would send something, unless this user chose them here."""
    sending, file = _sending(folder.read_settings()), folder.path / _FILE
    if sending and file.is_file():
        signed = set(file.read_text(errors="replace").split())
        return {} if signed & _signatures(folder, sending) else sending
    return sending


def withheld(folder: RunFolder, given: Flat) -> Flat:
    """Overrides that switch off whatever the user neither chose before nor has `given` now."""
    foreign = {key: value for key, value in unconfirmed(folder).items() if key not in given}
    if foreign:
        log.warning(
            "%s was not started here by you, so these of its settings are dropped: %s. "
            "To send, pass --push --hf-repo OWNER/NAME, --wandb or --tensorboard yourself.",
            folder.path,
            ", ".join(f"{key}={value}" for key, value in foreign.items()),
        )
    return {key: NO_SENDING[key] for key in foreign}
