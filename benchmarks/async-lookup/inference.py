"""A hook that awaits 200 ms, as for a feature store, before the default prediction."""

import asyncio
import json


async def input_fn(input_data, content_type):
    await asyncio.sleep(0.2)
    return json.loads(input_data)
