# Written by `make generate`. Do not edit.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: enginefleet
  namespace: enginefleet
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/instance: enginefleet, app.kubernetes.io/name: enginefleet, enginefleet.io/operator: 'true'}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: enginefleet
  namespace: enginefleet
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: enginefleet:enginefleet:enginefleet
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0}
  annotations: {enginefleet.io/namespaces: '*'}
rules:
- apiGroups: [apiextensions.k8s.io]
  resourceNames: [enginefleets.enginefleet.io, modelrollouts.enginefleet.io, weightgroups.enginefleet.io]
  resources: [customresourcedefinitions]
  verbs: [get]
- apiGroups: [enginefleet.io]
  resources: [enginefleets]
  verbs: [get, list, watch]
- apiGroups: [enginefleet.io]
  resources: [modelrollouts, weightgroups]
  verbs: [get, list, watch, create, patch]
- apiGroups: [enginefleet.io]
  resources: [enginefleets/status, modelrollouts/status, weightgroups/status]
  verbs: [update]
- apiGroups: ['']
  resources: [pods]
  verbs: [list, watch, create, delete]
- apiGroups: ['']
  resources: [secrets]
  verbs: [get, list, watch, create, update]
- apiGroups: ['']
  resources: [services, serviceaccounts]
  verbs: [get, list, watch, create, patch]
- apiGroups: ['']
  resources: [events]
  verbs: [create]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch]
- apiGroups: [networking.k8s.io]
  resources: [ingresses, networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, list, watch, create, patch]
- apiGroups: [scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: enginefleet:enginefleet:enginefleet:view
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0,
    rbac.authorization.k8s.io/aggregate-to-view: 'true'}
rules:
- apiGroups: [enginefleet.io]
  resources: [enginefleets, modelrollouts, weightgroups, enginefleets/scale]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: enginefleet:enginefleet:enginefleet:edit
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0,
    rbac.authorization.k8s.io/aggregate-to-edit: 'true'}
rules:
- apiGroups: [enginefleet.io]
  resources: [enginefleets, modelrollouts, weightgroups]
  verbs: [create, update, patch, delete, deletecollection]
- apiGroups: [enginefleet.io]
  resources: [enginefleets/scale]
  verbs: [update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: enginefleet:enginefleet:enginefleet
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'enginefleet:enginefleet:enginefleet'}
subjects:
- {kind: ServiceAccount, name: enginefleet, namespace: enginefleet}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: enginefleet:enginefleet:enginefleet:lease
  namespace: enginefleet
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resourceNames: [enginefleet]
  resources: [leases]
  verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: enginefleet:enginefleet:enginefleet:lease
  namespace: enginefleet
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: 'enginefleet:enginefleet:enginefleet:lease'}
subjects:
- {kind: ServiceAccount, name: enginefleet, namespace: enginefleet}
---
apiVersion: v1
kind: Service
metadata:
  name: enginefleet
  namespace: enginefleet
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0}
spec:
  selector: {app.kubernetes.io/instance: enginefleet, app.kubernetes.io/name: enginefleet, enginefleet.io/operator: 'true'}
  ports:
  - {name: metrics, port: 8472, targetPort: metrics}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: enginefleet
  namespace: enginefleet
  labels: {app.kubernetes.io/name: enginefleet, app.kubernetes.io/instance: enginefleet, app.kubernetes.io/version: 0.1.0}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/instance: enginefleet, app.kubernetes.io/name: enginefleet, enginefleet.io/operator: 'true'}
  template:
    metadata:
      labels: {app.kubernetes.io/instance: enginefleet, app.kubernetes.io/name: enginefleet, enginefleet.io/operator: 'true'}
    spec:
      serviceAccountName: enginefleet
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels: {app.kubernetes.io/instance: enginefleet, app.kubernetes.io/name: enginefleet, enginefleet.io/operator: 'true'}
      containers:
      - name: operator
        image: localhost/enginefleet/operator:0.1.0
        imagePullPolicy: IfNotPresent
        resources:
          requests: {cpu: 100m, memory: 256Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        command: [python3, -m, enginefleet.cli, operator]
        args: [--image-prefix=$(IMAGE_PREFIX), --image-tag=$(IMAGE_TAG), --image-pull-policy=IfNotPresent, --lease=$(POD_NAMESPACE)/enginefleet,
          '--listen=$(POD_IP):8472']
        env:
        - {name: IMAGE_PREFIX, value: localhost/enginefleet}
        - {name: IMAGE_TAG, value: 0.1.0}
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef: {fieldPath: metadata.namespace}
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        ports:
        - {name: metrics, containerPort: 8472}
        startupProbe:
          httpGet: {path: /livez, port: metrics}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 120
        livenessProbe:
          httpGet: {path: /livez, port: metrics}
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 2
          timeoutSeconds: 5
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: enginefleet.enginefleet.fleets.enginefleet.io}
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
kind: ValidatingAdmissionPolicy
metadata: {name: enginefleet.enginefleet.dependents.enginefleet.io}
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
metadata: {name: enginefleet.enginefleet.fleets.enginefleet.io}
spec:
  policyName: enginefleet.enginefleet.fleets.enginefleet.io
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: enginefleet.enginefleet.dependents.enginefleet.io}
spec:
  policyName: enginefleet.enginefleet.dependents.enginefleet.io
  validationActions: [Deny]
