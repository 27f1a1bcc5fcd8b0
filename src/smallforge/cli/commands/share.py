"""report, export and push."""

from pathlib import Path
from typing import Annotated

import typer

from smallforge.api import publishing
from smallforge.cli import output
from smallforge.cli.options import Json, RunPath, TrustCode
from smallforge.system.console import printable


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, comparisons or studies.")
    ],
    file: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default RUN/report.html.")
    ] = None,
    json: Json = False,
    trust_code: TrustCode = False,
) -> None:
    """Write one self-contained HTML page."""
    with output.working():
        written = publishing.report(*runs, output=file, trust_code=trust_code)
    if json:
        output.show({"report": str(written)}, json)
    else:
        print(printable(f"Wrote {written}. Open it in a browser."))


def export(
    run: RunPath,
    folder: Annotated[
        Path, typer.Argument(metavar="DIR|FILE.gguf", help="A new folder, or a new GGUF file.")
    ],
    dtype: Annotated[
        str,
        typer.Option(
            help="f32 or f16. Also bf16 for transformers, int8 for CTranslate2, and q8_0, q6_k, "
            "q5_k_m or q4_k_m for GGUF."
        ),
    ] = "f32",
    format: Annotated[
        str | None,
        typer.Option(help="transformers, gguf or ctranslate2. By default the suffix decides."),
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="A PEFT adapter, and no merged model.")
    ] = False,
    json: Json = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a model for transformers, llama.cpp, Ollama or CTranslate2, and check it."""
    with output.working():
        done = publishing.checked_export(
            run, folder, adapter=adapter, dtype=dtype, format=format, trust_code=trust_code
        )
    found = {k: str(v) if isinstance(v, Path) else v for k, v in vars(done).items()}
    output.show(
        {"output_file" if done.path.is_file() else "output_dir": found.pop("path")} | found, json
    )


def push(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    hf_repo: Annotated[
        str | None, typer.Option(help="OWNER/NAME; by default the run's own.")
    ] = None,
    json: Json = False,
) -> None:
    """Upload a run to the Hub, with a model card. A new repository is private."""
    with output.working():
        repository = publishing.push(run, hf_repo)
    output.show({"hf_repo": repository}, json)
