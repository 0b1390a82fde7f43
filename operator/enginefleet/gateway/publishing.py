"""The trainer's routes. A publish becomes a ModelRollout, which the operator treats like any other."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from enginefleet.api import agent, errors, publishing
from enginefleet.api.base import API_VERSION, Json, Model
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.group import GroupSpec, WeightGroup
from enginefleet.api.pairing import objection_to
from enginefleet.api.publishing import Needs, Published, PublishReply, PublishRequest, Terms
from enginefleet.api.revision import Publication
from enginefleet.api.rollout import ModelRollout, RolloutSpec
from enginefleet.gateway import admission
from enginefleet.gateway.view import View
from enginefleet.kube.client import Kind, KubeError, oldest_first
from enginefleet.transport import serving
from enginefleet.transport.agents import AgentLink
from enginefleet.transport.calls import TRANSFER

_POLL_SECONDS = agent.HEARTBEAT_SECONDS / 2
_NOT_YET = re.compile(r'User ".*" cannot \w+ resource|not yet ready to handle request')
"""A right that the operator has yet to grant, or an API server that has just started and knows of none."""


class Publishing:
    def __init__(self, view: View) -> None:
        self._view = view
        self._recorded: Publication | None = None
        self._written: ModelRollout | None = None

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(publishing.TERMS_PATH, self._terms),
            web.get(publishing.TEMPLATE_PATH, self._template),
            web.post(publishing.PUBLISH_PATH, self._publish),
            web.post(publishing.VERIFY_PATH, self._verify),
            web.get(publishing.NEEDS_PATH, self._needs),
            web.put(publishing.UPLOAD_PATH, self._upload),
        ]

    async def _terms(self, _request: web.Request) -> web.Response:
        if settled := self._settled():
            fleet, group = settled[0], None
        else:
            async with self._resources() as (fleet, _, group):
                pass
        weights, declared = fleet.status.weights, group and not group.is_owned_by(fleet)
        terms = Terms(
            method=fleet.spec.sync.method,
            device=fleet.spec.bundle.device,
            base=weights.committed.digest if weights.committed else None,
            digests=tuple(each.digest for each in (weights.active, weights.target) if each and each.digest),
            rendezvous=group.spec.rendezvous if group and declared else None,
        )
        return serving.reply(terms)

    async def _template(self, request: web.Request) -> web.StreamResponse:
        """The outline that a publish has to fill."""
        view, cause = self._view, self._view.why_not_serving()
        base, dtype = request.query.get("base"), view.fleet.spec.model.dtype if view.fleet else "auto"
        for link in view.agents:
            state = link.state or agent.AgentState()
            stand_in = state.staged_for(agent.TEMPLATE_SERIAL)
            if digest := base if base in state.holds else stand_in and stand_in.digest:
                path = agent.TEMPLATE_PATH.format(digest=digest)
                with suppress(errors.NotFoundError):  # It has just been evicted.
                    async with link.peer.open(
                        "GET", path, params={"dtype": dtype}, timeout=TRANSFER
                    ) as upstream:
                        return web.Response(body=await upstream.read(), content_type=upstream.content_type)
            if setback := state.setback_for(agent.TEMPLATE_SERIAL):
                cause = setback.failure.message
        raise errors.UnavailableError(f"an engine that holds the model ({cause})")

    async def _publish(self, request: web.Request) -> web.Response:
        return serving.reply(await self.advance(await serving.parse(request, PublishRequest)))

    async def open_fleet(self, *, sends: bool) -> EngineFleet:
        """The fleet as it is now, if it takes such a publish."""
        async with self._resources(sends=sends) as (fleet, _, _):
            return fleet

    async def advance(self, wanted: PublishRequest) -> PublishReply:
        """Record the publish or, if it is recorded, wait a while for its end. The caller repeats this."""
        recorded, self._recorded = self._recorded == wanted.publication, None
        if recorded and (reply := await self._outcome(wanted.publication)):
            return reply  # Most publishes end here, with no more reads.
        if not recorded and (settled := self._settled()):
            self._written = None
            with suppress(errors.FleetError, KubeError):  # Only what is read live may refuse a publish.
                is_new = settled[1].spec.published != wanted.publication and not wanted.rendezvous
                if is_new and admission.admit(*settled, wanted, self._view.stamps()) is None:
                    return await self._record(wanted, *settled)
        async with self._resources(sends=not wanted.publication.source) as (fleet, rollout, group):
            result = admission.outcome(fleet.status.weights, wanted.publication)
            if result is None and not (rollout and rollout.spec.published == wanted.publication):
                if served := admission.admit(fleet, rollout, wanted, self._view.stamps()):
                    return PublishReply(served=served)
                if wanted.rendezvous and (group is None or group.is_owned_by(fleet)):
                    spec = GroupSpec(fleet=self._view.name, **dict(wanted.rendezvous))
                    await self._put(fleet, WeightGroup, group, spec)
                return await self._record(wanted, fleet, rollout)
        reply = _ended(result) or await self._outcome(wanted.publication)
        return reply or PublishReply(waiting_for=_progress(rollout, group))

    def _settled(self) -> tuple[EngineFleet, ModelRollout] | None:
        """The fleet and its rollout with no read, if it serves what this gateway wrote last.

        The next write fails if anybody has changed the rollout since.
        """
        fleet, rollout = self._view.fleet, self._written
        if not (fleet and rollout and rollout.is_owned_by(fleet) and fleet.spec.sync.method == "delta"):
            return None
        weights = fleet.status.weights
        return (fleet, rollout) if not weights.target and rollout.spec.intent.means(weights.active) else None

    async def _record(
        self, wanted: PublishRequest, fleet: EngineFleet, old: ModelRollout | None
    ) -> PublishReply:
        spec = RolloutSpec(fleet=self._view.name, version=wanted.version, published=wanted.publication)
        spec = spec.replace(strategy=old.spec.strategy) if old else spec
        self._written = await self._put(fleet, ModelRollout, old, spec)
        self._recorded = wanted.publication
        return PublishReply(waiting_for="the operator, which has not taken the version up")

    async def _outcome(self, publication: Publication) -> PublishReply | None:
        view = self._view
        return _ended(
            await view.changes.within(
                _POLL_SECONDS,
                lambda: admission.outcome(view.fleet.status.weights, publication) if view.fleet else None,
            )
        )

    async def _verify(self, _: web.Request) -> web.Response:
        async def verify(link: AgentLink) -> errors.Failure | None:
            try:
                async with link.requests.track():
                    return (await link.peer.call("POST", agent.VERIFY_PATH, agent.Verdict)).failure
            except errors.FleetError as error:
                return error.to_failure()

        links = self._view.serving()
        failures = await asyncio.gather(*map(verify, links))
        return serving.reply(
            publishing.Verification(
                engines={link.name: failure for link, failure in zip(links, failures, strict=True)}
            )
        )

    async def _needs(self, request: web.Request) -> web.Response:
        """Answers when the needs are others than the caller's, or for a heartbeat."""
        known = request.query.get("known")
        await self._view.changes.within(agent.HEARTBEAT_SECONDS, lambda: self._present_needs().id != known)
        return serving.reply(self._present_needs())

    async def _upload(self, request: web.Request) -> web.Response:
        digest = request.match_info["digest"]
        for link in self._view.agents:
            if link.state and any(need.digest == digest and not need.epoch for need in link.state.needs):
                path = agent.CHECKPOINT_PATH.format(digest=digest)
                async with link.peer.open("PUT", path, data=request.content, timeout=TRANSFER):
                    return web.Response(status=204)
        raise errors.NotFoundError(f"no engine waits for {digest}")

    def _present_needs(self) -> Needs:
        """A broadcast is due once every rank of its epoch waits for it, and is over when none does."""
        ranks: Counter[agent.Need] = Counter()
        for link in self._view.agents:
            for need in link.state.needs if link.state else ():
                ranks[need] += link.state.ranks if link.state else 0
        due = [
            need for need, count in ranks.items() if need.epoch is None or count == need.epoch.world_size - 1
        ]
        needs = Needs(due=tuple(due), awaited=tuple(ranks))
        return needs.replace(id=needs.fingerprint())

    @asynccontextmanager
    async def _resources(
        self, *, sends: bool = True
    ) -> AsyncIterator[tuple[EngineFleet, ModelRollout | None, WeightGroup | None]]:
        """The fleet, its rollout and its group, read live. After a conflict the client asks again."""
        view = self._view
        try:
            # The rollout first: what it led to is then in the fleet, and a later change fails our write.
            rollouts, groups = await asyncio.gather(
                self._read(ModelRollout, view.name), self._read(WeightGroup, view.name)
            )
            fleet = await view.read_fleet()
            rollouts = oldest_first(rollouts + await self._read(ModelRollout, *fleet.status.rollouts))
            groups = oldest_first(groups + await self._read(WeightGroup, *fleet.status.groups))
            rollout = next((each for each in rollouts if not objection_to(each, fleet)), None)
            group = next((each for each in groups if not objection_to(each, fleet)), None)
            admission.check_open(fleet, rollout, sends=sends)
            if (
                groups
                and not group
                and (objection := objection_to(groups[0], fleet))
                and objection.reason == "WrongBackend"
                and not groups[0].metadata.owner_references
            ):
                raise errors.PublishRefusedError(
                    f"WeightGroup {groups[0].metadata.name}: {objection.message}"
                )
            yield fleet, rollout, group
        except KubeError as error:
            is_final = error.status in (400, 403, 422) and not _NOT_YET.search(str(error))
            kind = errors.PublishRefusedError if is_final else errors.UnavailableError
            raise kind(f"the API server: {error}") from error

    async def _read[D: (ModelRollout, WeightGroup)](self, kind: type[D], *names: str) -> list[D]:
        """By name, since the right to list would show this gateway those of other fleets."""
        view = self._view
        found = [await view.kube.read(kind, view.namespace, name) for name in names]
        return [each for each in found if each and each.spec.fleet == view.name]

    async def _put[D: (ModelRollout, WeightGroup)](
        self, fleet: EngineFleet, kind: type[D], existing: D | None, spec: Model
    ) -> D:
        view = self._view
        if existing is None:
            metadata = {
                "namespace": view.namespace,
                "name": view.name,
                "ownerReferences": [fleet.as_owner().to_json()],
            }
            body = await view.kube.apply_new(
                {
                    "apiVersion": API_VERSION,
                    "kind": kind.__name__,
                    "metadata": metadata,
                    "spec": spec.to_json(),
                }
            )
        elif existing.spec == spec:
            return existing
        else:
            # The generation guards against other writers of the spec, but not of the status.
            patch: list[Json] = [
                {"op": "test", "path": "/metadata/uid", "value": existing.metadata.uid},
                {"op": "test", "path": "/metadata/generation", "value": existing.metadata.generation},
                {"op": "replace", "path": "/spec", "value": spec.to_json()},
            ]
            if existing.metadata.generation == 1:
                # Until somebody applies to it, the API server keeps no owners, and takes a fifth less time.
                patch.append({"op": "add", "path": "/metadata/managedFields", "value": [{}]})
            body = await view.kube.patch(Kind.of(kind).path(view.namespace, view.name), patch)
        return kind.model_validate(body)


def _ended(result: Published | errors.FleetError | None) -> PublishReply | None:
    if isinstance(result, errors.FleetError):
        raise result
    return PublishReply(served=result) if result else None


def _progress(rollout: ModelRollout | None, group: WeightGroup | None) -> str | None:
    if group and group.status.failure:
        return f"the weight group: {group.status.failure.message}"
    ready = rollout and rollout.status.condition("Ready")
    if rollout and ready and ready.observed_generation == rollout.metadata.generation:
        return f"{ready.reason}: {ready.message}"
    return None
