"""The scale benchmark's stand-ins, given the goals and uploads of real agents, come to the same states."""

from enginefleet.api.names import AGENT_PORT
from enginefleet.transport.calls import http_url
from enginefleet_engine.agent.agent import Agent
from enginefleet_engine.agent.staging import Staging
from tests.simulation import ending
from tests.simulation.checkpoints import digest_of
from tests.simulation.story import serving
from tests.simulation.world import simulate
from tests.support.standins import StandIns

_COMPARED = {"goal", "term", "wanted", "floor", "ranks", "live", "serving", "holds", "staged", "needs"}


def test_stand_ins_report_what_real_agents_do(monkeypatch):
    shadows, set_goal, take_upload = (
        StandIns(lambda _: digest_of("good", 0)),
        Agent.set_goal,
        Staging.take_upload,
    )
    asked = []

    def shadow(context, ranks=0):
        if (url := http_url(context.address, AGENT_PORT)) not in shadows:
            shadows.add(url, ranks)
        return shadows[url]

    def set_both(agent, goal):
        set_goal(agent, goal)
        shadow(agent.context, ranks=int(agent.supervisor is not None)).set_goal(goal)

    async def upload_to_both(staging, digest, content):
        other = shadow(staging._context)
        asked.append(other.state.needs == tuple(job.need for job in staging.jobs.values() if job.need))
        assert not any(digest in each.state.holds for each in shadows.values())
        other.take(digest)
        await take_upload(staging, digest, content)

    def facts(state):
        return state.model_dump(include=_COMPARED, exclude={"staged": {"__all__": {"pinned_source"}}})

    async def story(world):
        user, pairs = await serving(world, "delta", 3), []
        for _ in range(3):
            await user.publish("good")
            await ending.rest(world)
            agents = [pod.agent for pod in world.nodes.pods.values()]
            pairs += [(facts(agent.state()), facts(shadow(agent.context).state)) for agent in agents]
        return pairs

    monkeypatch.setattr(Agent, "set_goal", set_both)
    monkeypatch.setattr(Staging, "take_upload", upload_to_both)
    real, stand_in = zip(*simulate(0, story), strict=True)
    assert (len(real), real, asked) == (12, stand_in, [True] * 3)
