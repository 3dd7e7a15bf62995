# A router that sends requests which start alike to the same server, so that a conversation finds its prefix.
# This file is checked against Kubernetes' schemas, but it has never run on a cluster.
# docs/several-cards.md#replicas gives the reasons for the flags, and what the router refuses or drops.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gaudi-router
spec:
  # Each router keeps its own record of which server has seen which prefix.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gaudi-router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gaudi-router}
    spec:
      serviceAccountName: gaudi-router
      terminationGracePeriodSeconds: 140
      containers:
        - name: router
          image: optimum-gen-hpu-router:0.3.2
          args:
            - --host=0.0.0.0
            - --port=30000
            - --api-key=$(API_KEY)
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --selector=app.kubernetes.io/name=gaudi-server
            - --policy=cache_aware
            # Keep this near the servers' --max_batch_size.
            - --balance-abs-threshold=32
            - --disable-circuit-breaker
            - --health-check-interval-secs=1
            - --health-failure-threshold=2
            - --retry-initial-backoff-ms=500
            - --shutdown-grace-period-secs=120
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: gaudi-server, key: api-key}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
          # This fails while the router has no healthy server.
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 10
            periodSeconds: 30
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
---
apiVersion: v1
kind: Service
metadata:
  name: gaudi-router
spec:
  selector: {app.kubernetes.io/name: gaudi-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gaudi-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gaudi-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gaudi-router
subjects:
  - {kind: ServiceAccount, name: gaudi-router}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gaudi-router}
