"""The kinds of task. Each has one home for its settings, starts, endings, observation, expert and drawing.

To add one, subclass `base.TaskKind` or `route.task.RouteTask` in a new file, and add a line to `TASK_KINDS`.
"""

ROUTE_TASK = "carla_rl.env.tasks.route.task:RouteTask"
"""The kind of a task that has none of the tables below."""

TASK_KINDS = {
    "lot": "carla_rl.env.tasks.parking.task:ParkingTask",
    "intersection": "carla_rl.env.tasks.intersection.task:IntersectionTask",
    "drive": "carla_rl.env.tasks.drive.task:DriveTask",
}
"""Each other kind, under the name of the table of settings that selects it in a task file."""
