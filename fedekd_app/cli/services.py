"""The commands for a federation across machines: `provision`, `keygen`, `coordinator` and `site`."""

from pathlib import Path
from typing import Annotated

import typer

from fedekd_app.errors import SettingsError


def provision(
    address: Annotated[
        str, typer.Argument(help="HOST or HOST:PORT, as the sites will dial it. The port is 8443 by default.")
    ],
    sites: Annotated[list[str] | None, typer.Argument(help="The names of the sites to add.")] = None,
    out: Annotated[Path, typer.Option(help="Where the folders go. Run again, it keeps what is there.")] = Path(
        "federation"
    ),
    key: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE.pub", help="A site that made its own key.")
    ] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A site to remove.")] = None,
    listen: Annotated[str | None, typer.Option(help="HOST:PORT for the gateway to listen on.")] = None,
    control_port: Annotated[int | None, typer.Option(help="The SuperLink's port on loopback, 8000 by default.")] = None,
    days: Annotated[int | None, typer.Option(min=1, max=3650, help="Issue a server certificate for this long.")] = None,
    require_approval: Annotated[
        bool, typer.Option(help="Whether each new site joins only the plans that `fedekd approve` has allowed there.")
    ] = True,
) -> None:
    """Write one folder for the coordinator and one for each site, with certificates, keys and start commands."""
    from fedekd_app.deploy import folders

    pairs = [text.partition("=") for text in key or []]
    if not all(name and file for name, _, file in pairs):
        raise SettingsError("--key: write it as NAME=FILE.pub")
    own_keys = {name: Path(file).expanduser() for name, _, file in pairs}
    for line in folders.provision(
        out,
        address,
        sites or [],
        own_keys=own_keys,
        remove=remove or [],
        listen=listen,
        control_port=control_port,
        days=days,
        require_approval=require_approval,
    ):
        typer.echo(line)
    typer.echo(f"Give each folder to its owner alone, who runs start.sh in it. Keep {out / 'authority'} offline.")
    if require_approval:
        typer.echo(
            "A site joins only a plan that is approved there: fedekd approve SITE_FOLDER experiment.toml\n"
            "That shows the plan and asks. A script gives the plan's hash instead: fedekd approve SITE_FOLDER HASH"
        )


def keygen(folder: Annotated[Path, typer.Argument(help="Where node.key and node.pub go.")] = Path()) -> None:
    """Make a site's own key, so that only its public half need leave the site."""
    from fedekd_app.deploy.keys import new_node_key

    new_node_key(folder / "node.key", folder / "node.pub")
    typer.echo(
        f"Send {folder / 'node.pub'} to the coordinator. node.key stays here, and goes in the folder that you get back."
    )


def coordinator(folder: Annotated[Path, typer.Argument(help="The coordinator's provisioned folder.")]) -> None:
    """Run the SuperLink and its gateway, and register the sites whose keys are in the folder."""
    from fedekd_app.deploy.coordinator import serve

    serve(folder.resolve(), typer.echo)


def site(folder: Annotated[Path, typer.Argument(help="The site's provisioned folder.")]) -> None:
    """Run a site's SuperNode, and the worker that answers its messages with the installed code."""
    from fedekd_app.deploy import node

    node.serve(folder.resolve(), typer.echo)
