"""For encoding.py: read a file as sft.py does, with whichever onepan is on the path, and print what that took."""

import json
import sys
import threading
import time
from pathlib import Path

from common import Plan, join
from data_tools import ChatData, Encoder
from recipes.sft import Config


def private_megabytes() -> float:
    """Without the pages of mapped files, which the ranks share and the system may drop."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def main(model: str, path: str) -> None:
    world, cfg = join(), Config(model=model, data=[path], out="-")
    encoder = Encoder.of(cfg)
    before = peak = private_megabytes()

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, private_megabytes())
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    data = ChatData(cfg, encoder)
    plan = Plan(cfg, world.size, data.sizes)
    seconds = time.perf_counter() - began
    for step in range(1, min(plan.steps, 100) + 1):
        for row in plan.rows(step):
            data[row]
    seconds, megabytes = map(max, zip(*world.gather((seconds, max(peak, private_megabytes()) - before))))
    count = len(data) + len(data.held_out)
    if world.is_main:
        print(json.dumps({"rows": count, "data, s": seconds, "rows a second": count / seconds, "peak MB": megabytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
