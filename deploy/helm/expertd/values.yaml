# sidecar: expertd runs in the model server's pods.
# daemonset: one expertd on each host, for ranks that live in different pods. No server is deployed.
mode: sidecar

# For a sidecar: the pods that one model spans. More than 1 gives a StatefulSet and the peer service.
nodes: 1
# For a sidecar on one node: independent copies.
replicas: 1

daemon:
  # The Dockerfile's target `cuda`.
  image: expertd:0.2.0-cuda
  imagePullPolicy: IfNotPresent
  user: 65532
  # The users that may connect, besides a sidecar's server.user.
  allowUsers: []
  # Whether workers of different users may be ranks of one group.
  mixUsers: false
  # How long a rank waits for a peer.
  timeout: 100s
  # How long running groups may go on after SIGTERM.
  drainSeconds: 30
  logLevel: info
  extraArgs: []
  env: []
  # Each rank has an engine process, and each transport has polling threads. A CPU limit stalls them.
  resources:
    requests: {cpu: "2", memory: 4Gi}
  # For a DaemonSet: the socket's folder on the host.
  hostPath: /run/expertd

server:
  # The Dockerfile's target `server`: vLLM or SGLang with the wheel.
  image: expertd:0.2.0-vllm
  imagePullPolicy: IfNotPresent
  # Unless set it is 1000, or daemon.user under an MPS that serves one user.
  user: null
  # These may use $(GPUS) for the GPUs of one pod; with several nodes also $(NODES), $(NODE_RANK) and
  # $(LEADER), the name of the first pod.
  command:
    - expertctl
    - run
    - --
    - vllm
    - serve
    - Qwen/Qwen3-30B-A3B
    - --data-parallel-size=$(GPUS)
    - --enable-expert-parallel
    - --all2all-backend=deepep_low_latency
  port: 8000
  readinessProbe:
    httpGet: {path: /health, port: http}
  # The time that the server may take to stop, before the sidecar's drain.
  stopSeconds: 30
  env: []
  resources: {}
  volumeMounts: []

gpu:
  # dra: one claim, which both containers share. It needs Kubernetes 1.34 and NVIDIA's DRA driver.
  # devicePlugin: the server asks for the GPUs, and NVIDIA's runtime shows expertd all of the host's.
  # none: the CPU backend.
  allocation: dra
  count: 8
  deviceClassName: gpu.nvidia.com
  resourceName: nvidia.com/gpu
  runtimeClassName: nvidia
  # Makes the placement `daemon` fast, and lets one process's fault take down the others.
  mps: false
  # Lets the two containers be different users under MPS. NVIDIA's DRA driver up to v0.4.1 cannot
  # prepare a claim that asks for this.
  mpsMultiUser: false

rdma:
  # What gives a container the NICs, such as {rdma/hca: 1} or {vpc.amazonaws.com/efa: 4}. Only expertd
  # gets it, along with IPC_LOCK.
  resources: {}

peers:
  # For a DaemonSet: whether groups may span hosts.
  enabled: false
  port: 7400
  transport: auto
  # A Secret with the key `secret`. If this and the next are empty, the chart makes one.
  secretName: ""
  # For mutual TLS: a Secret with tls.crt, tls.key and ca.crt. With several nodes, the certificate is
  # for *.RELEASE-pods.NAMESPACE.svc, unless the next value is set.
  tlsSecretName: ""
  # The DNS name in that certificate, which daemons then verify in place of one another's addresses.
  # A DaemonSet needs it, since its pods have no names in the DNS.
  tlsName: ""

# Whether the pods' first address is IPv6.
ipv6: false

metrics:
  port: 9464
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For all three, so that Prometheus and Grafana select them.
  labels: {}

networkPolicy:
  enabled: true
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Who may reach the server's port. Empty means anybody.
  serverFrom: []

pod:
  annotations: {}
  imagePullSecrets: []
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  volumes: []
