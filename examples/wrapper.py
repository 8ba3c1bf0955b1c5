"""Limit a function wherever it is called from."""

import anyio

import runpool

limit = runpool.Limiter(2)


@limit
async def query(name):
    print(f"{name} starts: {limit.active_count} running")
    await anyio.sleep(0.05)


async def main():
    async with anyio.create_task_group() as tasks:
        for name in "abcde":
            tasks.start_soon(query, name)


if __name__ == "__main__":
    anyio.run(main)
