"""What publishing adds to a run: its trackers and uploads."""

from typing import TYPE_CHECKING

from smallforge.config.model_names import names_code
from smallforge.config.settings import Settings
from smallforge.jobs.hooks import MakeCallbacks
from smallforge.runs.folder import RunFolder

if TYPE_CHECKING:
    from smallforge.training.loop import Callback, Loop


def publishing_callbacks(settings: Settings) -> MakeCallbacks:
    """Refuse a missing extra or a push that cannot succeed now, before any data is read."""
    from smallforge.publishing.trackers import chosen_trackers

    trackers, destination = chosen_trackers(settings), None
    if settings.output.push:
        from smallforge.publishing.hub.uploads import HubRepository, Uploads

        destination = HubRepository(settings.output.hf_repo)
        destination.check(with_code=names_code(settings.model.name))

    def make(loop: "Loop", folder: RunFolder) -> list["Callback"]:
        if destination:
            destination.create()
        made: list[Callback] = [tracker(loop, folder) for tracker in trackers]
        return [*made, Uploads(folder, destination)] if destination else made

    return make
