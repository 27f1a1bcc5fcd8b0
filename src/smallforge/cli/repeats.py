"""A flag that is given twice is never read as its last value alone."""

from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from smallforge.system.errors import InputError


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A copy of the command, in which every flag collects its values, reads them first."""
        collecting = copy(self)
        collecting.params = [copy(parameter) for parameter in self.params]
        single = [
            each
            for each in collecting.params
            if isinstance(each, TyperOption) and not (each.multiple or each.is_flag)
        ]
        for option in single:
            option.multiple = True
        values = collecting.make_parser(ctx).parse_args(list(args))[0]
        for option in single:
            if len(given := list(dict.fromkeys(values.get(option.name or "", ())))) > 1:
                raise InputError(
                    f"{option.opts[0]} is given as {given[0]} and as {given[1]}, and takes one "
                    "value. Remove the other."
                )
        return super().parse_args(ctx, args)
