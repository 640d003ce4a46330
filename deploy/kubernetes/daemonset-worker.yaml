# A pod that uses its host's daemon from daemonset.yaml. It runs the bench; put your worker there.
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
apiVersion: v1
kind: Pod
metadata:
  name: expertd-worker
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: one-gpu}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: worker
      image: "expertd:0.2.0-cuda"
      command: [expertctl, bench, --backend=cuda, --ranks=1]
      env:
        - {name: EXPERTD_SOCKET, value: /run/expertd/expertd.sock}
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
