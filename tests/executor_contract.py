"""What every executor must do. Run as a script, since a process can start Ray with its settings only once."""

import json
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

from reg.config.reading import Options
from reg.errors import InputError
from reg.runtime.placement import Placement
from reg.runtime.storage import Location
from reg.tagging.job import TaggingJob


def part_maker(folder):
    return lambda number: (folder / str(number)).write_json(number * 10)


def append(held, value):
    held.append(value)
    return list(held)


def train(folder, device):
    (folder / "trained").write_json(device.type)


def refuse():
    raise InputError("line 3 is wrong")


def observe(executor, folder):
    seen = {"map": executor.map([partial(pow, 2, power) for power in range(5)])}
    seen["nodes"] = executor.on_each_node(partial(pow, 2, 3))
    with executor.actors([partial(list, "a"), partial(list, "b")]) as actors:
        actors(append, [(1,), (2,)])
        seen["actors"] = actors(append, [(3,), (4,)])

    parts = [folder / f"parts/{number}" for number in range(3)]
    parts[1].write_json("kept")
    executor.map_parts("Parts", partial(part_maker, folder / "parts"), parts, [1] * 3, pool := executor.allocate(1, 1))
    seen["parts"] = [part.read_json() for part in parts]

    executor.train(partial(train, folder), pool, folder / "scratch")
    seen["train"] = (folder / "trained").read_json()
    seen["errors"] = []
    for count in [1, 2] * 6:  # a failure that races with the clean-up after it must not end the process
        try:
            executor.retry(partial(executor.map, [refuse] * count))
        except InputError as error:
            seen["errors"].append(str(error))
    return seen


if __name__ == "__main__":
    with Placement(sys.argv[1]).open(input_bytes=0) as executor:
        seen = observe(executor, Location.of(sys.argv[2]))
        job = TaggingJob(inputs=sys.argv[3:], out=f"{sys.argv[2]}/tagged.csv", options=Options(), tagger="fast")
        job.run(SimpleNamespace(open=lambda size: nullcontext(executor)))
    print(json.dumps(seen | {"used Ray": "ray" in sys.modules}))
