"""systemd units for the provisioned folders. They hold no text of the user's: the paths in them are fixed."""

_UNIT = """\
# Expects FedeKD in the environment /opt/fedekd, and this folder at /srv/fedekd/{role}, owned by the account fedekd.
#   cp fedekd-{role}.service /etc/systemd/system/ && systemctl enable --now fedekd-{role}
[Unit]
Description=FedeKD {role}
Wants=network-online.target
After=network-online.target time-sync.target

[Service]
User=fedekd
ExecStart=/opt/fedekd/bin/fedekd {role} /srv/fedekd/{role}
#Environment=https_proxy=http://HOST:PORT
Restart=on-failure
RestartSec=30
# It ends its own processes in order, and then exits with 128 + SIGTERM.
KillMode=mixed
SuccessExitStatus=143
# A worker that runs out of memory is replaced, so the rest must stay.
OOMPolicy=continue
UMask=0077
NoNewPrivileges=yes
PrivateTmp=yes
ProtectSystem=full

[Install]
WantedBy=multi-user.target
"""


def unit(role: str) -> dict[str, str]:
    """Its text by its file's name."""
    return {f"fedekd-{role}.service": _UNIT.format(role=role)}
