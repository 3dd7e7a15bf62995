# Servers of one model, with one card each. This file is checked against Kubernetes' schemas, but it has
# never run on a cluster. docs/operations.md says what the cluster needs and what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gaudi-server
spec:
  replicas: 2
  # Loading and a first warm-up can take far longer than the default of ten minutes.
  progressDeadlineSeconds: 7200
  strategy:
    # A rollout needs no spare card. With one replica and a spare card, swap the two numbers.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: gaudi-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gaudi-server}
    spec:
      runtimeClassName: habana
      # Intel's runtime needs it for several cards.
      hostIPC: true
      # Otherwise the server is process 1, which ignores a SIGTERM that comes while the model loads.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      # The preStop pause, then --drain_timeout, then time to release the card.
      terminationGracePeriodSeconds: 160
      containers:
        - name: server
          image: optimum-gen-hpu:0.2.0
          args:
            - serve
            - Qwen/Qwen3-8B
            - --host=0.0.0.0
            - --port=8000
            # Without this, a pod that lacks Intel's bridge would serve from the CPU emulator.
            - --device=hpu
            - --max_model_len=32768
            - --max_batch_size=32
            # By default the cache's shape follows the free memory, which may differ from start to start.
            - --kv_cache_bytes=40GB
            # Recipes made for other shapes can crash an engine, so each configuration has its own folder.
            - --recipe_cache=/recipes/qwen3-8b-32768-32-40GB
            - --drain_timeout=120
          # HABANA_VISIBLE_DEVICES is left to the device plugin, which sets it to this pod's cards.
          env:
            - name: OPTIMUM_GEN_HPU_API_KEY
              valueFrom:
                secretKeyRef: {name: gaudi-server, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: gaudi-server, key: hf-token, optional: true}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: http, containerPort: 8000}
          # For each card. There is no CPU limit, because throttling slows loading and compiling.
          resources:
            requests: {cpu: "8", memory: 64Gi}
            limits: {habana.ai/gaudi: "1", hugepages-2Mi: 4Gi, memory: 96Gi}
          # The port opens before the model loads, and /live passes from then on, however long warm-up takes.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          # This fails until the model is warm, and while the card stalls.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # This fails once the engine has died. A stall does not count, since a restart costs a warm-up.
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          lifecycle:
            # SIGTERM closes the port at once, so first let the router and the Service drop this pod.
            preStop:
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: recipes, mountPath: /recipes}
            - {name: habana-logs, mountPath: /var/log/habana_logs, subPathExpr: $(POD_NAME)}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: gaudi-models}
        # On the node's own disk, because the bridge locks these files.
        - name: recipes
          hostPath: {path: /var/cache/habana_recipes, type: DirectoryOrCreate}
        # After a crash or a hang, only these logs may have the cause.
        - name: habana-logs
          hostPath: {path: /var/log/habana_logs, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gaudi-server
  labels: {app.kubernetes.io/name: gaudi-server}
spec:
  selector: {app.kubernetes.io/name: gaudi-server}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gaudi-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gaudi-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gaudi-server}
