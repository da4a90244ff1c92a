"""A real nginx that ends TLS before one or more proxies, and takes them in turn."""

import asyncio
import socket
from contextlib import asynccontextmanager

from tests.support.programs import need

_CONFIG = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream foldline {{ {servers} }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate server.pem; ssl_certificate_key server.key;
        location / {{ proxy_pass http://foldline; proxy_set_header X-Forwarded-Proto $scheme; }}
    }}
}}
"""
_CERTIFICATE = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout server.key -out server.pem"


@asynccontextmanager
async def nginx(folder, origins):
    """Yields its origin."""
    program = need("nginx", "apt-get install nginx-light")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    servers = " ".join(f"server {origin.removeprefix('http://')};" for origin in origins)
    (folder / "nginx.conf").write_text(_CONFIG.format(servers=servers, port=port))
    certifying = await asyncio.create_subprocess_exec("openssl", *_CERTIFICATE.split(), cwd=folder)
    assert await certifying.wait() == 0
    process = await asyncio.create_subprocess_exec(program, "-p", folder, "-c", "nginx.conf", "-e", "stderr")
    try:
        while not (folder / "nginx.pid").exists():  # it is written once the port is bound
            assert process.returncode is None
            await asyncio.sleep(0.02)
        yield f"https://127.0.0.1:{port}"
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()
