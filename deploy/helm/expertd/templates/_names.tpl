{{/* Short enough for a StatefulSet's own labels, and for the suffixes here. */}}
{{- define "expertd.name" -}}
{{ .Release.Name | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "expertd.labels" -}}
app.kubernetes.io/name: expertd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "expertd.metadata" -}}
name: {{ include "expertd.name" . | quote }}
labels:
  {{- include "expertd.labels" . | nindent 2 }}
{{- end }}

{{- define "expertd.leader" -}}
{{ include "expertd.name" . }}-0.{{ include "expertd.name" . }}-pods
{{- end }}

{{/* MPS keeps a second user waiting until the first has left, unless it is in multi-user mode. */}}
{{- define "expertd.serverUser" -}}
{{- if not (kindIs "invalid" .Values.server.user) -}}
{{ int64 .Values.server.user }}
{{- else if and .Values.gpu.mps (not .Values.gpu.mpsMultiUser) -}}
{{ int64 .Values.daemon.user }}
{{- else -}}
1000
{{- end }}
{{- end }}

{{/* These four give "true" or nothing. */}}
{{- define "expertd.sidecar" -}}
{{ if eq .Values.mode "sidecar" }}true{{ end }}
{{- end }}

{{- define "expertd.multiNode" -}}
{{ if gt (int .Values.nodes) 1 }}true{{ end }}
{{- end }}

{{- define "expertd.hasPeers" -}}
{{ if or (include "expertd.multiNode" .) .Values.peers.enabled }}true{{ end }}
{{- end }}

{{/* No certificate can name a future pod's IP address, so under TLS daemons go by DNS names. */}}
{{- define "expertd.goesByName" -}}
{{ if and (include "expertd.hasPeers" .) .Values.peers.tlsSecretName (not .Values.peers.tlsName) }}true{{ end }}
{{- end }}

{{/* A claim template cannot be changed, so its name follows what it is made from. */}}
{{- define "expertd.claim" -}}
{{ include "expertd.name" . }}-{{ list .Values.mode .Values.gpu | toJson | sha256sum | trunc 6 }}
{{- end }}
