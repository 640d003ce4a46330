# Two ranks in pods of their own, which use their host's daemon from daemonset.yaml. They join and
# meet; put your worker there.
#
# Each pod has one GPU, and so cannot map the other's memory. That takes the placement `daemon`, in
# which only the engines do. It is slow unless the pods and the daemon are under one MPS server. For
# the placement `inline`, give the pods one ResourceClaim with all of the group's GPUs.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: expertd-workers
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels: {app.kubernetes.io/name: expertd-worker}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: one-gpu}
      # Without a rendezvous, a group lies on one host.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: expertd-worker}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: "expertd:0.2.0-vllm"
          command:
            - python3
            - -c
            - |
              import os
              import expertd

              rank, ranks = int(os.environ["JOB_COMPLETION_INDEX"]), int(os.environ["RANKS"])
              with expertd.Group("example", rank, ranks) as group:
                  group.barrier()
                  group.synchronize()
              print(f"rank {rank} has met its peers")
          env:
            - {name: RANKS, value: "2"}
            - {name: EXPERTD_SOCKET, value: /run/expertd/expertd.sock}
            - {name: EXPERTD_PLACEMENT, value: daemon}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            claims: [{name: gpu}]
          volumeMounts:
            - {name: expertd-socket, mountPath: /run/expertd, readOnly: true}
      volumes:
        - name: expertd-socket
          hostPath: {path: /run/expertd, type: Directory}
