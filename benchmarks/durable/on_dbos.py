"""DBOS on SQLite. It leaves the journal mode alone, so the file is made WAL first, which is in its favour."""

import asyncio
import sqlite3
from contextlib import closing

from dbos import DBOS

from benchmarks.durable.job import check_durability, measure


@DBOS.step()
async def add_one(count: int) -> int:
    return count + 1


@DBOS.workflow()
async def counting(steps: int) -> int:
    count = 0
    for _ in range(steps):
        count = await add_one(count)
    return count


async def main():
    with closing(sqlite3.connect("dbos.db")) as file:
        file.execute("PRAGMA journal_mode = WAL")
    quiet = {"enable_otlp": False, "run_admin_server": False, "log_level": "ERROR"}
    instance = DBOS(config={"name": "counting", "system_database_url": "sqlite:///dbos.db", **quiet})
    DBOS.launch()
    with instance._sys_db.engine.connect() as connection:
        check_durability(lambda name: connection.exec_driver_sql(f"PRAGMA {name}").scalar())
    await measure(counting)


try:
    asyncio.run(main())
finally:
    DBOS.destroy()
