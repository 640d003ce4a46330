{{- if eq .Values.gpu.allocation "dra" -}}
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: {{ include "expertd.claim" . }}
  labels:
    {{- include "expertd.labels" . | nindent 4 }}
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: {{ .Values.gpu.deviceClassName | quote }}
            {{- if include "expertd.sidecar" . }}
            count: {{ .Values.gpu.count }}
            {{- else }}
            # All of the host's GPUs, which stay free for the workers' own claims.
            allocationMode: All
            adminAccess: true
            {{- end }}
      {{- if .Values.gpu.mps }}
      config:
        - requests: [gpus]
          opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: MPS
                {{- /* The driver refuses a key that it does not know, whatever its value. */}}
                {{- if .Values.gpu.mpsMultiUser }}
                mpsConfig: {multiUser: true}
                {{- end }}
      {{- end }}
{{- end }}
