"""A lite server that logs the name of each call, before it answers."""

from carla_rl import cli
from carla_rl.server import __main__ as server
from carla_rl.server.rpc.dispatcher import RpcDispatcher


def dispatch_and_log(self, request, dispatch=RpcDispatcher.dispatch):
    print("call", request.method, flush=True)
    return dispatch(self, request)


if __name__ == "__main__":
    RpcDispatcher.dispatch = dispatch_and_log
    cli.run(server.main)
