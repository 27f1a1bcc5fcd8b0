"""The rows that a run validates on, or all the rows of a data set, as they were written."""

from contextlib import ExitStack
from tempfile import TemporaryFile

from smallforge.config.settings import DataSettings
from smallforge.data.holding_out import Member, divide
from smallforge.data.messages import Conversation
from smallforge.data.own_rows import Group
from smallforge.data.several import sources_of
from smallforge.data.shapes import Item
from smallforge.data.sources import Source
from smallforge.data.spool import Spool
from smallforge.system.disk_cache import cache_root


def held_out_conversations(data: DataSettings, whole: bool) -> list[Conversation]:
    items = held_out_rows(data, whole)
    firsts = (item.conversations[0] if isinstance(item, Group) else item for item in items)
    return [item for item in firsts if isinstance(item, Conversation)]


def held_out_rows(data: DataSettings, whole: bool) -> list[Item]:
    members = [each for each, _ in sources_of(data, whole) if isinstance(each, Member)]
    with ExitStack() as stack:

        def spool(source: Source, max_bytes: int | None) -> Spool:
            file = stack.enter_context(TemporaryFile(dir=cache_root()))
            return Spool(source, file, data, max_bytes)

        parts = (each.parts.get("val") for each in divide(members, data, spool))
        return [item for held, side in filter(None, parts) for item in held.items(side)]
