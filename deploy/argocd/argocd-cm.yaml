# Written by `make generate`. Do not edit.
apiVersion: v1
kind: ConfigMap
metadata: {name: argocd-cm}
data:
  resource.customizations.health.enginefleet.io_EngineFleet: |
    -- Argo CD's view of an EngineFleet, a ModelRollout or a WeightGroup. It uses none of Lua's optional libraries.
    local status = obj.status or {}
    if status.observedGeneration == obj.metadata.generation then
      for _, condition in ipairs(status.conditions or {}) do
        if condition.status == "True" then
          local health = {Ready = "Healthy", Reconciling = "Progressing", Stalled = "Degraded"}
          local paused = condition.type == "Reconciling" and condition.reason == "Paused"
          return {status = paused and "Suspended" or health[condition.type], message = condition.message}
        end
      end
    end
    return {status = "Progressing", message = "The operator has not seen this spec yet"}
  resource.customizations.health.enginefleet.io_ModelRollout: |
    -- Argo CD's view of an EngineFleet, a ModelRollout or a WeightGroup. It uses none of Lua's optional libraries.
    local status = obj.status or {}
    if status.observedGeneration == obj.metadata.generation then
      for _, condition in ipairs(status.conditions or {}) do
        if condition.status == "True" then
          local health = {Ready = "Healthy", Reconciling = "Progressing", Stalled = "Degraded"}
          local paused = condition.type == "Reconciling" and condition.reason == "Paused"
          return {status = paused and "Suspended" or health[condition.type], message = condition.message}
        end
      end
    end
    return {status = "Progressing", message = "The operator has not seen this spec yet"}
  resource.customizations.health.enginefleet.io_WeightGroup: |
    -- Argo CD's view of an EngineFleet, a ModelRollout or a WeightGroup. It uses none of Lua's optional libraries.
    local status = obj.status or {}
    if status.observedGeneration == obj.metadata.generation then
      for _, condition in ipairs(status.conditions or {}) do
        if condition.status == "True" then
          local health = {Ready = "Healthy", Reconciling = "Progressing", Stalled = "Degraded"}
          local paused = condition.type == "Reconciling" and condition.reason == "Paused"
          return {status = paused and "Suspended" or health[condition.type], message = condition.message}
        end
      end
    end
    return {status = "Progressing", message = "The operator has not seen this spec yet"}
