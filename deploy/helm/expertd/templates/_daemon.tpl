{{- define "expertd.arguments" -}}
{{- $any := ternary "[::]" "0.0.0.0" .Values.ipv6 -}}
{{- $host := ternary "[$(POD_IP)]" "$(POD_IP)" .Values.ipv6 -}}
{{- $leader := include "expertd.leader" . -}}
{{- if include "expertd.goesByName" . -}}
{{- /* gRPC matches a wildcard only if at least two labels follow it, so the short names will not do. */ -}}
{{- $host = printf "$(NODE_NAME).%s-pods.$(POD_NAMESPACE).svc" (include "expertd.name" .) -}}
{{- $leader = print $leader ".$(POD_NAMESPACE).svc" -}}
{{- end -}}
- --init
- --node-name=$(NODE_NAME)
- --admin-uid={{ int64 .Values.daemon.user }}
{{- if include "expertd.sidecar" . }}
- --allow-uid={{ include "expertd.serverUser" . }}
{{- end }}
{{- range .Values.daemon.allowUsers }}
- --allow-uid={{ int64 . }}
{{- end }}
{{- if .Values.daemon.mixUsers }}
- --mix-users
{{- end }}
- {{ print "--timeout=" .Values.daemon.timeout | quote }}
- --drain-grace={{ int .Values.daemon.drainSeconds }}s
- --log-level={{ .Values.daemon.logLevel }}
- --log-format=json
- --trace-dir=/tmp/traces
- --metrics={{ $any }}:{{ .Values.metrics.port }}
{{- if include "expertd.hasPeers" . }}
- --peer-listen={{ $any }}:{{ .Values.peers.port }}
- --peer-advertise={{ $host }}:{{ .Values.peers.port }}
- {{ print "--transport=" .Values.peers.transport | quote }}
{{- if .Values.peers.tlsSecretName }}
- --peer-cert=/etc/expertd/peers/tls.crt
- --peer-key=/etc/expertd/peers/tls.key
- --peer-ca=/etc/expertd/peers/ca.crt
{{- with .Values.peers.tlsName }}
- {{ print "--peer-tls-name=" . | quote }}
{{- end }}
{{- else }}
- --peer-secret-file=/etc/expertd/peers/secret
{{- end }}
{{- end }}
{{- if include "expertd.multiNode" . }}
- --rendezvous={{ $leader }}:{{ .Values.peers.port }}
{{- end }}
{{- range .Values.daemon.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "expertd.daemon" -}}
{{- $sidecar := include "expertd.sidecar" . -}}
{{- $resources := deepCopy (.Values.daemon.resources | default dict) -}}
{{- with .Values.rdma.resources }}
{{- $resources = merge $resources (dict "limits" .) }}
{{- end }}
{{- if eq .Values.gpu.allocation "dra" }}
{{- $resources = merge $resources (dict "claims" (list (dict "name" "gpus"))) }}
{{- end -}}
name: expertd
image: {{ .Values.daemon.image | quote }}
imagePullPolicy: {{ .Values.daemon.imagePullPolicy }}
{{- if $sidecar }}
# A native sidecar: it starts before the server, and gets SIGTERM after the server has ended.
restartPolicy: Always
{{- end }}
{{- if .Values.rdma.resources }}
# Kubernetes gives a capability to a user other than root only through a file that has it.
command: [with-ipc-lock, expertd]
{{- else }}
command: [expertd]
{{- end }}
args:
  {{- include "expertd.arguments" . | nindent 2 }}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef: {fieldPath: {{ if $sidecar }}metadata.name{{ else }}spec.nodeName{{ end }}}
  {{- if include "expertd.goesByName" . }}
  - name: POD_NAMESPACE
    valueFrom:
      fieldRef: {fieldPath: metadata.namespace}
  {{- else if include "expertd.hasPeers" . }}
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  {{- end }}
  {{- if eq .Values.gpu.allocation "devicePlugin" }}
  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
  {{- end }}
  {{- with .Values.daemon.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  - {name: expertd-metrics, containerPort: {{ .Values.metrics.port }}}
  {{- if include "expertd.hasPeers" . }}
  - {name: expertd-peers, containerPort: {{ .Values.peers.port }}}
  {{- end }}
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
  runAsUser: {{ int64 .Values.daemon.user }}
  runAsGroup: {{ int64 .Values.daemon.user }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- if .Values.rdma.resources }}
    add: [IPC_LOCK]
    {{- end }}
resources:
  {{- toYaml $resources | nindent 2 }}
volumeMounts:
  - {name: expertd-socket, mountPath: /run/expertd}
  - {name: expertd-tmp, mountPath: /tmp}
  {{- if include "expertd.hasPeers" . }}
  - {name: expertd-peers, mountPath: /etc/expertd/peers, readOnly: true}
  {{- end }}
{{- end }}
