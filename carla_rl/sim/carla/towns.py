"""Loads a town on a server: one of its own by name, or one of ours sent as OpenDRIVE."""

from __future__ import annotations

from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog, opendrive, town_cache
from carla_rl.roads.opendrive import GENERATED_MAP_NAME
from carla_rl.roads.town import Town
from carla_rl.sim.carla import generated_towns
from carla_rl.sim.carla.connection import Connection, filter_client_warnings

LARGE_MAPS = ("Town11", "Town12", "Town13")


def listed_towns(connection: Connection) -> dict[str, str]:
    """The names of the server's own towns, keyed by the same in lower case."""
    with connection.guard("listing its towns"):
        names = [path.rpartition("/")[2] for path in connection.client.get_available_maps()]
    return {name.lower(): name for name in names if name != GENERATED_MAP_NAME}


def current_map(connection: Connection) -> tuple[str, str]:
    """The name and OpenDRIVE text of the loaded town."""
    with connection.guard("sending its map"), filter_client_warnings():
        carla_map = connection.world.get_map()
        name = carla_map.name.rpartition("/")[2]
        return name, carla_map.to_opendrive()


def load_listed(connection: Connection, name: str) -> None:
    """Loads one of the server's own towns, unless it is there already: each load leaks memory in the server."""
    current_name, _ = current_map(connection)
    if current_name != name:
        with connection.guard(f"loading {name}"), filter_client_warnings():
            connection.world = connection.client.load_world(name)


def load(connection: Connection, town: str, preferred_town: str) -> Town:
    """Loads `preferred_town` or `town` if the server lists it, and otherwise sends `town` as OpenDRIVE.

    A town that ships with carla_rl is always sent. The result is compiled from the server's own text.
    """
    listed = listed_towns(connection)
    shipped = {path.stem.lower() for path in town_cache.shipped_folder().glob("*.xodr")}
    name = listed.get(preferred_town.lower())
    if name is None and town.lower() not in shipped:
        name = listed.get(town.lower())
    if name in LARGE_MAPS:
        raise CarlaRLError(
            f"{name} is a large map, whose far cars CARLA puts to sleep. Choose another town, or give the path of its "
            ".xodr file (see `carla-rl maps list`) to have the server build only its roads."
        )
    if name is None:
        name, text = _send_opendrive(connection, town, listed)
    else:
        load_listed(connection, name)
        _, text = current_map(connection)
    return town_cache.from_text(text, name, f"{name} of the server {connection.server}")


def _send_opendrive(connection: Connection, town: str, listed: dict[str, str]) -> tuple[str, str]:
    """Has the server build a town, unless it holds it already. Returns its name, and the text it was built from."""
    server = connection.server
    try:
        path = catalog.find(town)
    except CarlaRLError as error:
        raise CarlaRLError(f"{error} The server {server} has: {', '.join(listed.values())}.") from None
    catalog.load(path)  # a map that fails here could crash the server
    name = path.stem
    text = opendrive.prepare(catalog.read(path)).text
    digest = opendrive.digest(text)
    if generated_towns.is_loaded(server, connection.world.id, digest):
        return name, text
    with generated_towns.send_lock(server, digest):
        server_name, server_text = current_map(connection)
        if server_name in (GENERATED_MAP_NAME, *LARGE_MAPS) or opendrive.digest(server_text) != digest:
            _generate_world(connection, name, text)
            _, server_text = current_map(connection)
    if opendrive.digest(server_text) != digest:
        raise CarlaRLError(
            f"the server {server} was sent {name} but built another town. Check that it may write "
            "to its own installation, and that nobody else sends towns to servers of that installation."
        )
    generated_towns.record_loaded(server, connection.world.id, digest)
    return name, server_text


def _generate_world(connection: Connection, name: str, text: str) -> None:
    import carla

    parameters = carla.OpendriveGenerationParameters(
        max_road_length=500.0, wall_height=0.0, additional_width=1.0, enable_pedestrian_navigation=False
    )
    with connection.guard(f"building {name}"), filter_client_warnings():
        connection.world = connection.client.generate_opendrive_world(text, parameters)
        if not connection.world.get_map().get_spawn_points():  # it read the file while another server wrote it
            connection.world = connection.client.generate_opendrive_world(text, parameters)
