apiVersion: v2
name: expertd
description: Dispatch and combine for mixture-of-experts models, as a sidecar or a DaemonSet
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
