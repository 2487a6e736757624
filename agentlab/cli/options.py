"""What the options of several subcommands share."""

from __future__ import annotations

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for a program.")


def checked_seconds(
    ctx: click.Context, option: click.Parameter, value: float | None
) -> float | None:
    if value is not None and not value >= 0:
        raise click.BadParameter("must be zero or more seconds")
    return value
