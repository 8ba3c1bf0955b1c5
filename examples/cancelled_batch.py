"""Give a batch half a second, and keep what it finished."""

import anyio

import runpool


async def work(seconds):
    await anyio.sleep(seconds)
    return f"slept {seconds} s"


async def main():
    try:
        deadline = anyio.move_on_after(0.5)
        await runpool.map_concurrent(work, [0.01, 60, 0.02, 60], cancel_scope=deadline)
    except runpool.Aborted as aborted:
        for index, result in aborted.finished.items():
            print(f"item {index}: {result.unwrap()}")


if __name__ == "__main__":
    anyio.run(main)
