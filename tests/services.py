"""Real servers on loopback, for tests and benchmarks. One that is missing is an error."""

import contextlib
import glob
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import psycopg
import redis

# A port is bound some time after it is drawn, so each pytest worker draws from its own.
_TESTER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_TESTERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_unused_ports = list(range(12000 + _TESTER, 22000, _TESTERS))


def wait_until(condition, seconds=90, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def free_port():
    """Below the ports that the kernel hands to clients, so that it stays free over a restart."""
    while True:
        port = _unused_ports.pop(secrets.randbelow(len(_unused_ports)))
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def program(name):
    own = Path(__file__).parents[1] / ".services/bin"
    places = [
        *sorted(glob.glob("/usr/lib/postgresql/*/bin")),
        os.environ["PATH"],
        str(own),
        "/usr/sbin",
    ]
    found = shutil.which(name, path=os.pathsep.join(places))
    assert found, f"{name} is not installed. `make test` installs it."
    return found


class Server:
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="batchmill-service-"))
        self.port = free_port()
        self.process = None
        self.user = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                list(map(str, self.command())),
                stdout=log,
                stderr=log,
                cwd=self.folder,
                user=self.user,
            )
        wait_until(self._is_up, what=type(self).__name__)

    def _is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        try:
            self.ping()
        except (OSError, redis.RedisError, psycopg.Error):
            return False
        return True

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()


class Redis(Server):
    def __init__(self, *options):
        super().__init__()
        self.options = options
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, retry=None)

    def command(self):
        return [
            program("redis-server"),
            "--bind",
            "127.0.0.1",
            "--port",
            self.port,
            "--save",
            "",
            *self.options,
        ]

    def ping(self):
        self.client.ping()


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # An immediate shutdown: the next start is a crash recovery.

    program = staticmethod(program)

    def __init__(self, listen="127.0.0.1", trusted=None, syncs=False):
        """Without syncing it survives a crash of its own, though not one of the machine."""
        super().__init__()
        self.listen, self.syncs = listen, syncs
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self.user = pwd.getpwnam("nobody").pw_uid
            os.chown(self.folder, self.user, -1)
        initdb = [
            self.program("initdb"),
            "-D",
            "data",
            "-U",
            "mill",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run(initdb, cwd=self.folder, user=self.user, check=True, capture_output=True)
        if trusted:
            with open(self.folder / "data/pg_hba.conf", "a") as rules:
                rules.write(f"host all all {trusted} trust\n")

    def command(self):
        address = ["-h", self.listen, "-p", self.port, "-k", ""]
        # A finished test's ledgers keep their connections until they are collected.
        settings = ["-c", f"fsync={self.syncs}", "-c", "max_connections=500"]
        return [self.program("postgres"), "-D", "data", *address, *settings]

    def connect(self):
        return psycopg.connect(f"postgresql://mill@127.0.0.1:{self.port}/postgres", autocommit=True)

    def ping(self):
        self.connect().close()

    def new_database(self, encoding="UTF8"):
        name = f"ledger_{secrets.token_hex(4)}"
        with self.connect() as connection:
            connection.execute(
                f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
                if encoding != "UTF8"
                else f"CREATE DATABASE {name}"
            )
        return f"postgresql://mill@127.0.0.1:{self.port}/{name}"


class PostgresWithVectors(Postgres):
    """The user `guest` needs a password."""

    def __init__(self, **settings):
        super().__init__(**settings)
        rules = self.folder / "data/pg_hba.conf"
        rules.write_text(f"host all guest 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")

    def program(self, name):
        built = Path(__file__).parents[1] / ".services/pgvector"
        assert (built / "bin" / name).exists(), (
            "pgvector is not installed. `make test` installs it."
        )
        return built / "bin" / name


class PgBouncer(Server):
    """In transaction mode, with two sessions for all clients."""

    def __init__(self, postgres):
        super().__init__()
        self.user, self._theirs = postgres.user, f":{postgres.port}/"
        self.folder.chmod(0o755)
        (self.folder / "users").write_text('"mill" ""\n')
        (self.folder / "settings.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 2\n"
        )

    def command(self):
        return [program("pgbouncer"), "settings.ini"]

    def connect(self, database="postgres"):
        return psycopg.connect(f"postgresql://mill@127.0.0.1:{self.port}/{database}")

    def ping(self):
        self.connect().close()

    def url_of(self, url):
        return url.replace(self._theirs, f":{self.port}/")


class S3(Server):
    """SeaweedFS, which honours conditional writes."""

    def __init__(self):
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.settings = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "mill",
            "AWS_SECRET_ACCESS_KEY": "mill-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._ports = [
            f"-{part}.port{kind}={free_port()}"
            for part in ("master", "volume", "filer")
            for kind in ("", ".grpc")
        ] + [f"-s3.port.grpc={free_port()}"]
        (self.folder / "s3.json").write_text(
            '{"identities": [{"name": "mill", "actions": ["Admin"], '
            '"credentials": [{"accessKey": "mill", "secretKey": "mill-secret"}]}]}'
        )

    def command(self):
        return [
            *(
                program("weed"),
                "server",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-dir=.",
                *self._ports,
            ),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=200"),
            *("-s3", f"-s3.port={self.port}", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        ]

    def ping(self):
        urllib.request.urlopen(f"{self.endpoint}/healthz", timeout=2).close()

    def files(self):
        import s3fs

        return s3fs.S3FileSystem(
            key="mill", secret="mill-secret", endpoint_url=self.endpoint, use_listings_cache=False
        )

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(4)}"
        self.files().mkdir(name)
        return f"s3://{name}"
