"""What can go wrong, by the classes of Sieve, Acto and Anvil. Each fault says what it did."""

import asyncio

from enginefleet.kube.client import KubeError


def crash_operator(world, _):
    """Before or after one of its next writes or goals."""
    world.crash_at = world.effects + world.chance.randint(1, 16)
    return "an operator is about to crash"


def edit_during_a_write(world, _):
    """The operator's next write of the fleet's status meets a conflict, as after an autoscaler's edit."""

    def handle(method, path, *rest):
        if method == "PUT" and "/enginefleets/" in path and not struck:
            struck.append(path)
            raise KubeError(409, "the object has been modified")
        return usual(method, path, *rest)

    usual, struck, world.api.handle = world.api.handle, [], handle
    return "the next write of the status will conflict"


def second_leader(world, _):
    """The first has stood still, and goes on as if nothing had happened."""
    old, seconds = world.operators[-1].process, world.chance.uniform(0.5, 8)
    world.network.cut(old.name, "*", seconds)
    world.loop.call_later(seconds + world.chance.uniform(0, 3), world.kill_operator, old)
    return f"{old.name} freezes for {seconds:.1f} s, and {world.start_operator().name} leads too"


def slow_links(world, _):
    name = world.chance.choice(_watchers(world)).process.name
    world.network.slow(name, seconds := world.chance.choice([0.1, 1, 1, 7]))
    return f"{name} reads and writes up to {seconds} s late"


def drop_events(world, _):
    watcher, seconds = world.chance.choice(_watchers(world)), world.chance.uniform(0.5, 8)
    watcher.kube.drop_events(seconds)
    return f"{watcher.process.name} misses events for {seconds:.1f} s"


def cut_link(world, _):
    one, seconds = world.chance.choice(_watchers(world)).process.name, world.chance.choice([1, 4, 14])
    other = world.chance.choice(["api", *(pod.host for pod in _running(world))])
    world.network.cut(one, other, seconds)
    return f"{one} cannot reach {other} for {seconds} s"


def hide_engine(world, _):
    """It serves on, and only the gateway's floor keeps it from serving an old version."""
    pod = world.chance.choice(_running(world))
    for each in world.operators:
        world.network.cut(each.process.name, pod.host, 14)
    return f"no operator reaches {pod.host} for 14 s"


def stop_api_server(world, _):
    world.network.cut("api", "*", seconds := world.chance.uniform(0.5, 8))
    return f"the API server is away for {seconds:.1f} s"


def harm_pod(world, _):
    pod = world.chance.choice(_running(world))
    harms = {
        "crashes": pod.crash,
        "is evicted": pod.evict,
        "loses its node": pod.lose_node,
        "is deleted by somebody": lambda: world.delete("pods", pod.name),
        "loses its engine": lambda: pod.engine and pod.engine.kill(),
    }
    what = world.chance.choice(list(harms))
    harms[what]()
    return f"{pod.host} {what}"


def lose_all_pods(world, _):
    for pod in _running(world):
        pod.evict()
    return "all pods are evicted"


def crash_gateway(world, _):
    if gateway := world.gateway:
        world.stop_gateway()
        world.ensure_gateway(gateway.fleet)
    return "the gateway restarts"


def crash_trainer(_, user):
    if user.trainers:
        user.trainers[-1].process.kill()
        user.start_trainer()
    return "any trainer is replaced by one with no snapshot"


_ODDS = {
    crash_operator: 5,
    edit_during_a_write: 2,
    second_leader: 3,
    slow_links: 2,
    drop_events: 2,
    cut_link: 2,
    hide_engine: 2,
    stop_api_server: 1,
    harm_pod: 6,
    lose_all_pods: 1,
    crash_gateway: 1,
    crash_trainer: 1,
}


def strike(world, user):
    if world.operators and _running(world):
        fault = world.chance.choices(list(_ODDS), list(_ODDS.values()))[0]
        world.note(f"FAULT {fault(world, user)}")


async def end(world):
    """Lets the faults run out, and deletes the nodes that were lost."""
    deaf = (each.kube.deaf_until - world.loop.time() + 1 for each in _watchers(world))
    await asyncio.sleep(max([world.network.heal(), *deaf]) + 3 * (len(world.operators) != 1))
    world.crash_at = None
    for pod in list(world.nodes.pods.values()):
        if pod.host in world.network.dark:
            pod.remove()
    world.note("no more faults")


def _running(world):
    return [pod for pod in world.nodes.pods.values() if pod.process.alive]


def _watchers(world):
    return [*world.operators, *filter(None, [world.gateway])]
