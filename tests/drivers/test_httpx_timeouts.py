"""httpx gives a connection back inside an anyio shield, which `task.cancel()` breaks through.

So the control is no standard here: it can leave connections stuck, and runpool must not.
"""

import asyncio

import httpx
import pytest
from batches import ENTRIES
from libraries import lost_http_connections

CONNECTIONS = 8
SHORTEST = 0.0005


@pytest.mark.parametrize("entry", ["map", "queue", "run"])
def test_a_thousand_short_timeouts_leave_no_connection_stuck(entry, new_witness):
    async def main(address):
        limits = httpx.Limits(max_connections=CONNECTIONS)
        options = {"base_url": address, "limits": limits, "timeout": None, "trust_env": False}
        async with httpx.AsyncClient(**options) as client:

            async def get(path):
                return (await client.get(path)).text

            # The timeout grows until requests get through, then begins again. So on a machine of
            # any speed, it falls in every stage of a request.
            timeouts, timeout = 0, SHORTEST
            while timeouts < 1000:
                results = await ENTRIES[entry](get, ["/page/1"] * CONNECTIONS, CONNECTIONS, timeout)
                assert {type(each) for each in results} <= {str, TimeoutError}, results
                late = sum(isinstance(each, TimeoutError) for each in results)
                timeouts += late
                timeout = timeout * 1.15 if late and timeout < 1 else SHORTEST
            return await lost_http_connections(get, CONNECTIONS)

    with new_witness("http") as witness:
        assert asyncio.run(main(witness.address)) == 0
