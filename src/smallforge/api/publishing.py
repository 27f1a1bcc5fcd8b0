"""The Python functions that show a run or hand it on."""

from pathlib import Path

from smallforge.api.training import PathLike
from smallforge.runs.consent import unconfirmed
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.system import downloads
from smallforge.system.errors import InputError
from smallforge.system.files import refuse_filled, replacing, write_text


def report(*runs: PathLike, output: PathLike | None = None, trust_code: bool = False) -> Path:
    """Write one HTML page for runs, comparisons or studies. By default it goes into the first."""
    from smallforge.publishing.report import render

    if not runs:
        raise InputError("Name a run, a comparison or a study.")
    paths = [Path(run).expanduser() for run in runs]
    file = Path(output).expanduser() if output else paths[0] / "report.html"
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{file} should end in .html.")
    write_text(file, render(paths, trust_code))
    return file


def export(run: PathLike, folder: PathLike, *, adapter: bool = False) -> Path:
    """Write a run's best weights as a `transformers` model, or with `adapter` as a PEFT adapter."""
    import torch

    from smallforge.publishing.export import write_export
    from smallforge.runs.assembly import open_run

    destination = refuse_filled(Path(folder).expanduser())
    loaded = open_run(downloads.local_run(run), torch.device("cpu"), CustomCode())
    with replacing(destination.absolute()) as partial:
        write_export(loaded, partial, adapter=adapter)
    return destination


def push(run: PathLike, hf_repo: str | None = None) -> str:
    """Upload a run. A repository that does not exist yet is made private."""
    from smallforge.publishing.uploads import Destination, stage

    folder = RunFolder.existing(run)
    folder.read_record()
    if not hf_repo and (named := unconfirmed(folder).get("output.hf_repo")):
        raise InputError(
            f"{run} names the repository {named}, but was not started here by you. "
            "Say where to push it: --hf-repo OWNER/NAME."
        )
    destination = Destination(hf_repo or folder.read_settings().output.hf_repo)
    destination.upload(stage(folder))
    return destination.repository
