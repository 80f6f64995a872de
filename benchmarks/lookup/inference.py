"""A hook that waits 200 ms, as for a feature store, before the default prediction."""

import json
import time


def input_fn(input_data, content_type):
    time.sleep(0.2)
    return json.loads(input_data)
