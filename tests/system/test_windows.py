"""What Windows refuses, imitated on Linux, where /proc tells which files are open or mapped."""

import errno
import os
import sys
import threading
from pathlib import Path

import psutil
import pytest
from helpers import TINY, assert_same_weights, train_until_crash

import smallforge
from smallforge import InputError
from smallforge.runs.folder import RunFolder
from smallforge.system import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
SHORT = TINY | {"max_steps": 6, "save_every": 1, "eval_every": 2}


def refuse_in_use(path, dir_fd=None):
    path = Path(os.readlink(f"/proc/self/fd/{dir_fd}") if dir_fd else "", path).absolute()
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    held = mapped | {file.path for file in psutil.Process().open_files()}
    if any(f"{name}/".startswith(f"{path}/") for name in held):
        raise PermissionError(errno.EACCES, "The file is being used by another process", str(path))


@pytest.fixture(autouse=True)
def synced(monkeypatch):
    """Brings in Windows's rules. Holds the files that were forced to disk."""
    import fcntl

    replace, unlink, fsync, found = os.replace, os.unlink, os.fsync, []

    def strict_replace(source, target):
        refuse_in_use(source)
        refuse_in_use(target)
        if os.path.isdir(target):
            raise PermissionError(errno.EACCES, "Access is denied", str(target))
        replace(source, target)

    def strict_unlink(path, *, dir_fd=None):
        refuse_in_use(path, dir_fd)
        unlink(path, dir_fd=dir_fd)

    def strict_fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        found.append(descriptor)
        fsync(descriptor)

    monkeypatch.setattr(files, "WINDOWS", True)
    monkeypatch.setattr(files, "_PATIENCE", [0.05] * 10)
    strict = {"replace": strict_replace, "rename": strict_replace, "unlink": strict_unlink}
    for name, function in (strict | {"fsync": strict_fsync}).items():
        monkeypatch.setattr(os, name, function)
    return found


def test_a_run_resumes_past_a_damaged_checkpoint_and_exports_to_an_empty_folder(text):
    smallforge.train(text, output_dir="whole", **SHORT)
    train_until_crash(4, dataset=text, output_dir="broken", **SHORT)
    newest = Path("broken/checkpoints/step-00000004/model.safetensors")
    newest.write_bytes(newest.read_bytes()[:-4] + b"oops")
    smallforge.resume("broken")
    assert_same_weights("whole", "broken")
    Path("exported").mkdir()
    smallforge.export("broken", "exported")
    assert Path("exported/model.safetensors").is_file()


def test_a_start_that_fails_gives_its_own_message_and_frees_the_folder(text):
    with pytest.raises(InputError, match="no size"):
        smallforge.train(text, output_dir="run", **SHORT | {"size": "vast"})
    assert smallforge.train(text, output_dir="run", **SHORT | {"max_steps": 1}).steps == 1


def test_a_damaged_cache_entry_is_replaced(chats, monkeypatch, tmp_path):
    monkeypatch.setenv("SMALLFORGE_CACHE", str(tmp_path / "cache"))
    options = TINY | {"seq_len": 128, "preview": True}
    expected = smallforge.train(chats, **options)
    next(tmp_path.glob("cache/*/val.mask")).write_bytes(b"\1")
    assert smallforge.train(chats, **options) == expected


def test_writing_waits_for_a_reader_such_as_a_virus_scanner(synced):
    path = Path("note.txt")
    path.write_text("old")
    with path.open() as reader:
        with pytest.raises(PermissionError):
            files.write_text(path, "new")
        assert [file.read_text() for file in Path().iterdir()] == ["old"]
        threading.Timer(0.1, reader.close).start()
        files.write_text(path, "new")
    assert (path.read_text(), len(synced)) == ("new", 2)


def test_the_command_to_resume_is_quoted_as_cmd_and_powershell_read_it():
    assert RunFolder(r"runs\gpt").resume_command == r"smallforge resume runs\gpt"
    assert RunFolder(r"my runs\a&b").resume_command == r'smallforge resume "my runs\a&b"'
