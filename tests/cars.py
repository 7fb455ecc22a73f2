"""One built-in car with direct controls, for tests of the vehicle dynamics."""

import numpy as np

from carla_rl.sim import vehicle
from carla_rl.sim.scene import BODY

TICK = 0.05


class Car:
    def __init__(self, speed, slope=0.0):
        self.bodies = np.zeros(1, BODY)
        self.motions = np.zeros(1, vehicle.MOTION)
        self.body = self.bodies[0]
        self.motion = self.motions[0]
        self.motion["speed"] = speed
        self.motion["gear_sign"] = 1
        self.body["slope"] = slope

    def drive(self, seconds, pedal=0.0, steer=0.0, hold=False):
        """Applies the controls for this long. With `hold`, the throttle keeps the present speed instead."""
        speed = self.motion["speed"]
        self.motion["throttle"] = max(pedal, 0)
        self.motion["brake"] = max(-pedal, 0)
        self.motion["steer"] = steer
        for _ in range(round(seconds / TICK)):
            if hold:
                self.motion["throttle"] = vehicle.pedal_for(np.zeros(1), np.array([speed]))[0]
            vehicle.drive(self.bodies, self.motions, TICK)
        return self
