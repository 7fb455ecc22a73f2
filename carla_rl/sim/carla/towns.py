"""Which town a server holds: loading one of its own, or sending it one as OpenDRIVE."""

from __future__ import annotations

from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog, opendrive
from carla_rl.roads.town import Town
from carla_rl.sim.carla import generated_towns
from carla_rl.sim.carla.address import GENERATED
from carla_rl.sim.carla.connection import Connection, without_idle_warnings

TILED = ("Town11", "Town12", "Town13")


def listed_towns(connection: Connection) -> dict[str, str]:
    """The server's towns, by their names in lower case."""
    with connection.guard("listing its towns"):
        names = [path.rpartition("/")[2] for path in connection.client.get_available_maps()]
    return {name.lower(): name for name in names if name != GENERATED}


def current_map(connection: Connection) -> tuple[str, str]:
    """The name and OpenDRIVE text of the loaded town."""
    with connection.guard("sending its map"), without_idle_warnings():
        loaded = connection.world.get_map()
        return loaded.name.rpartition("/")[2], loaded.to_opendrive()


def load_listed(connection: Connection, name: str) -> None:
    """Loads a town unless it is there already: each load leaks memory in the server."""
    if current_map(connection)[0] != name:
        with connection.guard(f"loading {name}"), without_idle_warnings():
            connection.world = connection.client.load_world(name)


def enter(connection: Connection, town: str, preferred: str) -> Town:
    """Loads `preferred` or `town` if the server lists it, else sends `town` as OpenDRIVE. The result is compiled
    from the server's own text."""
    listed = listed_towns(connection)
    ours = {path.stem.lower() for path in catalog.own_folder().glob("*.xodr")}
    name = listed.get(preferred.lower()) or (None if town.lower() in ours else listed.get(town.lower()))
    if name in TILED:
        raise CarlaRLError(f"{name} is a large map, whose far cars CARLA puts to sleep. Choose another town.")
    if name is None:
        name, text = _send(connection, town, listed)
    else:
        load_listed(connection, name)
        text = current_map(connection)[1]
    return catalog.from_text(text, name, f"{name} of the server {connection.server}")


def _send(connection: Connection, town: str, listed: dict[str, str]) -> tuple[str, str]:
    """Returns the town's name, and the text that the server has built it from."""
    import carla

    try:
        path = catalog.find(town)
    except CarlaRLError as error:
        raise CarlaRLError(f"{error} The server {connection.server} has: {', '.join(listed.values())}.") from None
    catalog.load(path)  # a map that fails here could crash the server
    text = opendrive.prepare(catalog.read(path)).text
    digest = opendrive.digest(text)
    if generated_towns.holds(connection.server, connection.world.id, digest):
        return path.stem, text
    with generated_towns.turn_to_send(connection.server, digest):
        name, held = current_map(connection)
        if name == GENERATED or opendrive.digest(held) != digest:
            parameters = carla.OpendriveGenerationParameters(
                max_road_length=500.0, wall_height=0.0, additional_width=1.0, enable_pedestrian_navigation=False
            )
            with connection.guard(f"building {path.stem}"), without_idle_warnings():
                connection.world = connection.client.generate_opendrive_world(text, parameters)
                if not connection.world.get_map().get_spawn_points():  # it read the file as another server wrote it
                    connection.world = connection.client.generate_opendrive_world(text, parameters)
            held = current_map(connection)[1]
    if opendrive.digest(held) != digest:
        raise CarlaRLError(
            f"the server {connection.server} was sent {path.stem} but built another town. Check that it may write "
            "to its own installation, and that nobody else sends towns to servers of that installation."
        )
    generated_towns.remember(connection.server, connection.world.id, digest)
    return path.stem, held
