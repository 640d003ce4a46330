{{- $sidecar := include "expertd.sidecar" . }}
{{- if and .Values.gpu.mps (not (and $sidecar (eq .Values.gpu.allocation "dra"))) }}
{{- fail "gpu.mps needs mode=sidecar and gpu.allocation=dra: MPS serves the containers of one claim" }}
{{- end }}
{{- if and .Values.gpu.mpsMultiUser (not .Values.gpu.mps) }}
{{- fail "gpu.mpsMultiUser needs gpu.mps" }}
{{- end }}
{{- $oneUser := eq (include "expertd.serverUser" . | int64) (int64 .Values.daemon.user) }}
{{- if and .Values.gpu.mps (not .Values.gpu.mpsMultiUser) (not $oneUser) }}
{{- fail "MPS serves one user at a time, so server.user must be unset or equal to daemon.user; with a DRA driver newer than v0.4.1 you may set gpu.mpsMultiUser instead" }}
{{- end }}
{{- if and (include "expertd.multiNode" .) (not $sidecar) }}
{{- fail "nodes is for mode=sidecar; a DaemonSet's groups span hosts with peers.enabled" }}
{{- end }}
{{- if and (include "expertd.multiNode" .) (ne (int .Values.replicas) 1) }}
{{- fail "replicas must be 1 with several nodes; install a release for each copy" }}
{{- end }}
{{- if and (not $sidecar) (not .Values.daemon.allowUsers) }}
{{- fail "mode=daemonset needs daemon.allowUsers: the user ids of the workers" }}
{{- end }}
{{- if and .Values.peers.secretName .Values.peers.tlsSecretName }}
{{- fail "set peers.secretName or peers.tlsSecretName, not both" }}
{{- end }}
{{- if and .Values.peers.tlsName (not .Values.peers.tlsSecretName) }}
{{- fail "peers.tlsName needs peers.tlsSecretName" }}
{{- end }}
{{- if and (include "expertd.goesByName" .) (not (include "expertd.multiNode" .)) }}
{{- fail "these pods have no DNS names for TLS to verify; set peers.tlsName to a DNS name that the certificate has" }}
{{- end }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.metricsFrom) .Values.metrics.podMonitor }}
{{- fail "metrics.podMonitor needs networkPolicy.metricsFrom, or Prometheus is shut out" }}
{{- end }}
