{{- define "expertd.server" -}}
{{- $user := include "expertd.serverUser" . -}}
{{- $resources := deepCopy (.Values.server.resources | default dict) -}}
{{- if eq .Values.gpu.allocation "dra" }}
{{- $resources = merge $resources (dict "claims" (list (dict "name" "gpus"))) }}
{{- else if eq .Values.gpu.allocation "devicePlugin" }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resourceName .Values.gpu.count)) }}
{{- end -}}
name: server
image: {{ .Values.server.image | quote }}
imagePullPolicy: {{ .Values.server.imagePullPolicy }}
command:
  {{- toYaml .Values.server.command | nindent 2 }}
env:
  - {name: EXPERTD_SOCKET, value: /run/expertd/expertd.sock}
  # The image need not know the user.
  - {name: USER, value: server}
  - {name: HOME, value: /home/server}
  - {name: GPUS, value: {{ .Values.gpu.count | quote }}}
  {{- if include "expertd.multiNode" . }}
  - {name: NODES, value: {{ .Values.nodes | quote }}}
  - {name: LEADER, value: {{ include "expertd.leader" . }}}
  - name: NODE_RANK
    valueFrom:
      fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
  {{- end }}
  {{- with .Values.server.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  - {name: http, containerPort: {{ .Values.server.port }}}
{{- with .Values.server.readinessProbe }}
readinessProbe:
  {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  runAsNonRoot: {{ ne $user "0" }}
  runAsUser: {{ $user }}
  runAsGroup: {{ $user }}
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
resources:
  {{- toYaml $resources | nindent 2 }}
volumeMounts:
  - {name: expertd-socket, mountPath: /run/expertd, readOnly: true}
  - {name: server-home, mountPath: /home/server}
  {{- /* With MPS, the DRA driver mounts a /dev/shm of its own. */}}
  {{- if not .Values.gpu.mps }}
  - {name: server-shm, mountPath: /dev/shm}
  {{- end }}
  {{- with .Values.server.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
