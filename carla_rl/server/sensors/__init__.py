"""The sensors of a lite server that measure periodically."""

from carla_rl.server import blueprints
from carla_rl.server.sensors.base import Sensor
from carla_rl.server.sensors.cameras import DepthCamera, RgbCamera, SemanticCamera
from carla_rl.server.sensors.lidars import Lidar, SemanticLidar
from carla_rl.server.sensors.navigation import Gnss, Imu

SENSOR_CLASSES: dict[str, type[Sensor]] = {
    blueprints.GNSS: Gnss,
    blueprints.IMU: Imu,
    blueprints.RGB_CAMERA: RgbCamera,
    blueprints.SEMANTIC_CAMERA: SemanticCamera,
    blueprints.DEPTH_CAMERA: DepthCamera,
    blueprints.LIDAR: Lidar,
    blueprints.SEMANTIC_LIDAR: SemanticLidar,
}
