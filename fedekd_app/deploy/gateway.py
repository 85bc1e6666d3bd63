"""The one door that sites can reach. Flower's own port also serves its Control API, which starts runs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from fedekd_app.config.deployment import CoordinatorFile
from fedekd_app.errors import FedeKDError, SettingsError

_OLDEST_NGINX = (1, 19, 5)  # the first with -e
_NGINX = """\
daemon off;
master_process off;
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream superlink {{ server 127.0.0.1:{control_port}; keepalive 32; keepalive_timeout 2s; }}
    server {{
        listen {listen} ssl;
        ssl_certificate "{folder}/server.crt";
        ssl_certificate_key "{folder}/server.key";
        ssl_protocols TLSv1.2 TLSv1.3;
        client_max_body_size 16m;  # Flower sends arrays in chunks of 5 MB
        location /v1/fleet/ {{
            # With a path here, nginx forwards the address that it matched, not the one that was sent.
            proxy_pass https://superlink/v1/fleet/;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_request_buffering off;
            proxy_buffering off;
            proxy_read_timeout 300s;
            proxy_ssl_verify on;
            proxy_ssl_name localhost;
            proxy_ssl_trusted_certificate "{folder}/ca.crt";
        }}
        location / {{ return 403; }}
    }}
}}
"""


def find_nginx() -> str:
    if not (nginx := shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")):
        raise FedeKDError("the gateway needs nginx: on Debian or Ubuntu, apt-get install nginx-light")
    version = re.search(r"/(\d+\.\d+\.\d+)", subprocess.run([nginx, "-v"], capture_output=True, text=True).stderr)
    if version and tuple(map(int, version[1].split("."))) < _OLDEST_NGINX:
        raise FedeKDError(
            f"the gateway needs nginx {'.'.join(map(str, _OLDEST_NGINX))} or later, and {nginx} is {version[1]}: "
            "put a newer one on the PATH, such as nginx.org's package"
        )
    return nginx


def nginx_configuration(folder: Path, config: CoordinatorFile) -> str:
    if any(mark in str(folder) for mark in '"$\\\n'):
        raise SettingsError(f"nginx cannot use a folder whose path holds a quotation mark, $ or backslash: {folder}")
    return _NGINX.format(folder=folder, listen=config.gateway, control_port=config.control_port)
