# Written by `make generate`. Do not edit.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: RELEASE.fleets.enginefleet.io}
spec:
  matchConstraints:
    resourceRules:
    - apiGroups: [enginefleet.io]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [enginefleets]
  validations:
  - {expression: '!has(object.spec.gateway.ingress) || (oldObject != null && object.spec.gateway.?ingress == oldObject.spec.gateway.?ingress)
      || authorizer.group(''networking.k8s.io'').resource(''ingresses'').namespace(request.namespace).check(''create'').allowed()',
    message: spec.gateway.ingress needs the right to create Ingresses, reason: Forbidden}
  - {expression: (object.spec.gateway.service.type == 'ClusterIP' && !has(object.spec.gateway.service.annotations))
      || (oldObject != null && object.spec.gateway.service == oldObject.spec.gateway.service) || authorizer.group('').resource('services').namespace(request.namespace).check('create').allowed(),
    message: spec.gateway.service needs the right to create Services, reason: Forbidden}
  - {expression: (oldObject != null && object.spec == oldObject.spec) || authorizer.group('').resource('pods').namespace(request.namespace).check('list').allowed(),
    message: 'a fleet needs the right to list pods, which its gateway gets', reason: Forbidden}
  - {expression: oldObject != null || authorizer.group('networking.k8s.io').resource('networkpolicies').namespace(request.namespace).check('create').allowed(),
    message: 'a fleet needs the right to create NetworkPolicies, as it opens its engines'' ports', reason: Forbidden}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: RELEASE.fleets.enginefleet.io}
spec:
  policyName: RELEASE.fleets.enginefleet.io
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: RELEASE.dependents.enginefleet.io}
spec:
  matchConstraints:
    resourceRules:
    - apiGroups: [enginefleet.io]
      apiVersions: ['*']
      operations: [CREATE, UPDATE]
      resources: [modelrollouts, weightgroups]
  validations:
  - {expression: (oldObject != null && object.spec == oldObject.spec) || authorizer.group('enginefleet.io').resource('enginefleets').namespace(request.namespace).name(object.spec.fleet).check('get').allowed(),
    message: spec.fleet needs the right to get that EngineFleet, reason: Forbidden}
  - {expression: oldObject == null || (oldObject != null && object.spec.fleet == oldObject.spec.fleet) || authorizer.group('enginefleet.io').resource('enginefleets').namespace(request.namespace).name(oldObject.spec.fleet).check('get').allowed(),
    message: another spec.fleet needs the right to get the former EngineFleet too, reason: Forbidden}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: RELEASE.dependents.enginefleet.io}
spec:
  policyName: RELEASE.dependents.enginefleet.io
  validationActions: [Deny]
