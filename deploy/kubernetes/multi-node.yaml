# SGLang on 2 nodes of 8 GPUs, over RDMA. First make the peers' secret:
#   kubectl create secret generic expertd-peers --from-file=secret=<(openssl rand -hex 32)
# scripts/manifests renders this file from deploy/examples/multi-node.yaml.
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
    # All ports: libfabric, NCCL and the servers choose theirs at run time.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: expertd
              app.kubernetes.io/instance: "expertd"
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
    apps.kubernetes.io/pod-index: "0"
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: expertd-pods
  labels:
    app.kubernetes.io/name: expertd
    app.kubernetes.io/instance: "expertd"
spec:
  clusterIP: None
  # The pods must find one another in order to become ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: expertd
    app.kubernetes.io/instance: "expertd"
  ports:
    - {name: expertd-peers, port: 7400}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: "expertd"
  labels:
    app.kubernetes.io/name: expertd
    app.kubernetes.io/instance: "expertd"
spec:
  replicas: 2
  serviceName: expertd-pods
  # No pod is ready without the others, so they start together, and are replaced together by hand.
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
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
          # Kubernetes gives a capability to a user other than root only through a file that has it.
          command: [with-ipc-lock, expertd]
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
            - --peer-listen=0.0.0.0:7400
            - --peer-advertise=$(POD_IP):7400
            - "--transport=auto"
            - --peer-secret-file=/etc/expertd/peers/secret
            - --rendezvous=expertd-0.expertd-pods:7400
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: expertd-metrics, containerPort: 9464}
            - {name: expertd-peers, containerPort: 7400}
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
              add: [IPC_LOCK]
          resources:
            claims:
            - name: gpus
            limits:
              rdma/hca: 1
            requests:
              cpu: "2"
              memory: 4Gi
          volumeMounts:
            - {name: expertd-socket, mountPath: /run/expertd}
            - {name: expertd-tmp, mountPath: /tmp}
            - {name: expertd-peers, mountPath: /etc/expertd/peers, readOnly: true}
      containers:
        - name: server
          image: "expertd:0.2.0-sglang"
          imagePullPolicy: IfNotPresent
          command:
            - python3
            - -m
            - sglang.launch_server
            - --model-path=deepseek-ai/DeepSeek-V3
            - --tp-size=16
            - --dp-size=16
            - --enable-dp-attention
            - --moe-a2a-backend=deepep
            - --nnodes=$(NODES)
            - --node-rank=$(NODE_RANK)
            - --dist-init-addr=$(LEADER):20000
            - --host=0.0.0.0
            - --port=8000
          env:
            - {name: EXPERTD_SOCKET, value: /run/expertd/expertd.sock}
            # The image need not know the user.
            - {name: USER, value: server}
            - {name: HOME, value: /home/server}
            - {name: GPUS, value: "8"}
            - {name: NODES, value: "2"}
            - {name: LEADER, value: expertd-0.expertd-pods}
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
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
        - name: expertd-peers
          secret:
            secretName: "expertd-peers"
            defaultMode: 288  # 0440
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
