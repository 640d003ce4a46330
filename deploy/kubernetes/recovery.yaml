# vLLM on the 8 GPUs of one node, which goes on serving if it loses up to two of its ranks.
# scripts/manifests renders this file from deploy/examples/recovery.yaml.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "expertd"
  labels:
    app.kubernetes.io/name: expertd
    app.kubernetes.io/instance: "expertd"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: expertd
      app.kubernetes.io/instance: "expertd"
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9464}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
    - ports: [{port: 8000}]
---
apiVersion: v1
kind: Service
metadata:
  name: "expertd"
  labels:
    app.kubernetes.io/name: expertd
    app.kubernetes.io/instance: "expertd"
spec:
  selector:
    app.kubernetes.io/name: expertd
    app.kubernetes.io/instance: "expertd"
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "expertd"
  labels:
    app.kubernetes.io/name: expertd
    app.kubernetes.io/instance: "expertd"
spec:
  replicas: 1
  # An update needs no spare GPUs.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: expertd
      app.kubernetes.io/instance: "expertd"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: expertd
        app.kubernetes.io/instance: "expertd"
    spec:
      automountServiceAccountToken: false
      # A Service named expertd or vllm would otherwise set variables that look like their settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 100
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      resourceClaims:
        - {name: gpus, resourceClaimTemplateName: expertd-102339}
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      initContainers:
        - name: expertd
          image: "expertd:0.2.0-cuda"
          imagePullPolicy: IfNotPresent
          # A native sidecar: it starts before the server, and gets SIGTERM after the server has ended.
          restartPolicy: Always
          command: [expertd]
          args:
            - --init
            - --node-name=$(NODE_NAME)
            - --admin-uid=65532
            - --allow-uid=1000
            - "--timeout=100s"
            - --drain-grace=30s
            - --log-level=info
            - --log-format=json
            - --trace-dir=/tmp/traces
            - --metrics=0.0.0.0:9464
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: expertd-metrics, containerPort: 9464}
          startupProbe:
            exec: {command: [expertctl, health, --live]}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 60
          # A restart ends every group, so only a minute's silence causes one.
          livenessProbe:
            exec: {command: [expertctl, health, --live]}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 3
          readinessProbe:
            exec: {command: [expertctl, health]}
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            claims:
            - name: gpus
            requests:
              cpu: "2"
              memory: 4Gi
          volumeMounts:
            - {name: expertd-socket, mountPath: /run/expertd}
            - {name: expertd-tmp, mountPath: /tmp}
      containers:
        - name: server
          image: "expertd:0.2.0-vllm"
          imagePullPolicy: IfNotPresent
          command:
            - expertctl
            - run
            - --survive=2
            - --timeout=30s
            - --
            - vllm
            - serve
            - Qwen/Qwen3-30B-A3B
            - --data-parallel-size=$(GPUS)
          env:
            - {name: EXPERTD_SOCKET, value: /run/expertd/expertd.sock}
            # The image need not know the user.
            - {name: USER, value: server}
            - {name: HOME, value: /home/server}
            - {name: GPUS, value: "8"}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet:
              path: /health
              port: http
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            claims:
            - name: gpus
          volumeMounts:
            - {name: expertd-socket, mountPath: /run/expertd, readOnly: true}
            - {name: server-home, mountPath: /home/server}
            - {name: server-shm, mountPath: /dev/shm}
      volumes:
        - {name: expertd-socket, emptyDir: {medium: Memory}}
        - {name: server-home, emptyDir: {}}
        - {name: server-shm, emptyDir: {medium: Memory}}
        - {name: expertd-tmp, emptyDir: {}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: expertd-102339
  labels:
    app.kubernetes.io/name: expertd
    app.kubernetes.io/instance: "expertd"
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: "gpu.nvidia.com"
            count: 8
