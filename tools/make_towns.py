"""Builds the shipped towns and compiles them: `python tools/make_towns.py [NAME...]` rewrites them in envs/towns."""

import argparse

from town_building.city import city
from town_building.small_towns import grid, lot, ring, roundabout, village

from carla_rl.roads import town_cache

TOWNS = (grid, village, ring, roundabout, lot, city)

if __name__ == "__main__":
    builds = {build.__name__: build for build in TOWNS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", type=str.lower, help="the default is every town")
    names = parser.parse_args().names or builds
    for name in names:
        if name not in builds:
            parser.error(f"no town is called {name!r}; choose from {', '.join(builds)}")
    for name in dict.fromkeys(names):
        town = builds[name]()
        path = town_cache.shipped_folder() / f"{town.name}.xodr"
        path.write_text(town.text())
        town_cache.compile_to(path.with_suffix(".npz"), path.read_text(), str(path))
        print(f"wrote {path} and its compiled form")
