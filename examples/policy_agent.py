"""A script of your own, in which a policy drives: python policy_agent.py [POLICY [PORT]]"""

import sys

import carla

import carla_rl

policy = sys.argv[1] if len(sys.argv) > 1 else "expert"
world = carla.Client("127.0.0.1", int(sys.argv[2]) if len(sys.argv) > 2 else 2000).get_world()
settings = world.get_settings()
world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.05))
start, *_, goal = world.get_map().get_spawn_points()
vehicle = world.spawn_actor(world.get_blueprint_library().find("vehicle.lincoln.mkz_2020"), start)
try:
    agent = carla_rl.PolicyAgent(vehicle, policy)
    agent.set_destination(goal.location)
    while not agent.done():
        vehicle.apply_control(agent.run_step())
        world.tick()
    print(f"Arrived, {vehicle.get_location().distance_2d(goal.location):.1f} m from the goal.")
finally:
    vehicle.destroy()
    world.apply_settings(settings)
