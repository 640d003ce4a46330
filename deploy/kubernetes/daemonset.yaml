# One expertd on each GPU host, for workers in pods of their own. The namespace needs a label:
#   kubectl label namespace NAME resource.kubernetes.io/admin-access=true
# scripts/manifests renders this file from deploy/examples/daemonset.yaml.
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
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "expertd"
  labels:
    app.kubernetes.io/name: expertd
    app.kubernetes.io/instance: "expertd"
spec:
  # Replacing a daemon's pod ends its groups, so the operator says when.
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
      terminationGracePeriodSeconds: 70
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      resourceClaims:
        - {name: gpus, resourceClaimTemplateName: expertd-e9f232}
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      initContainers:
        # The kubelet makes the host's folder for root.
        - name: own-socket-folder
          image: "expertd:0.2.0-cuda"
          imagePullPolicy: IfNotPresent
          command: [chown, "65532", /run/expertd]
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: expertd-socket, mountPath: /run/expertd}
      containers:
        - name: expertd
          image: "expertd:0.2.0-cuda"
          imagePullPolicy: IfNotPresent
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
                fieldRef: {fieldPath: spec.nodeName}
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
      volumes:
        - name: expertd-socket
          hostPath: {path: "/run/expertd", type: DirectoryOrCreate}
        - {name: expertd-tmp, emptyDir: {}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: expertd-e9f232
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
            # All of the host's GPUs, which stay free for the workers' own claims.
            allocationMode: All
            adminAccess: true
