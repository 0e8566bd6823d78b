"""A key-value store: Redis where `redis-server` is installed, and SQLite otherwise."""

import shutil
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path

import redis


class RedisStore(redis.Redis):
    @contextmanager
    def stalled(self) -> Iterator[None]:
        self.client_pause(2000)
        yield


class SqliteStore:
    """The part of Redis's interface that the example uses."""

    def __init__(self, path: str) -> None:
        self.path = path

    def mset(self, values: dict[int, bytes]) -> None:
        with closing(sqlite3.connect(self.path)) as database, database:
            database.execute("create table if not exists items (key integer primary key, value blob)")
            database.executemany("replace into items values (?, ?)", values.items())

    def mget(self, keys: list[int]) -> list[bytes | None]:
        with closing(sqlite3.connect(self.path)) as database:
            rows = [database.execute("select value from items where key = ?", [k]).fetchone() for k in keys]
        return [row and row[0] for row in rows]

    @contextmanager
    def stalled(self) -> Iterator[None]:
        with closing(sqlite3.connect(self.path)) as database:
            database.execute("begin exclusive")
            yield


def open_store(address: str) -> AbstractContextManager[RedisStore | SqliteStore]:
    is_redis = address.endswith(".sock")
    return RedisStore(unix_socket_path=address) if is_redis else nullcontext(SqliteStore(address))


@contextmanager
def new_store(path: Path) -> Iterator[str]:
    """The address of an empty store, which lasts for the block."""
    if not shutil.which("redis-server"):
        yield f"{path}.db"
        return
    socket = Path(f"{path}.sock")
    command = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=path.parent) as server:
        try:
            while not socket.exists():
                if server.poll() is not None:
                    raise RuntimeError("redis-server didn't start")
                time.sleep(0.01)
            yield str(socket)
        finally:
            server.terminate()
