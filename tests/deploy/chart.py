"""The chart's variants, and what they render to."""

import functools
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/expertd"
EXAMPLES = sorted((ROOT / "deploy/examples").glob("*.yaml"))
MANIFESTS = sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))

DAEMONSET = {"mode": "daemonset", "daemon": {"allowUsers": [1000, 1000680000]}}
SCRAPER = [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]
# glibc removes these, and the image's LD_LIBRARY_PATH, for a program whose file has a capability.
FRAGILE_VARIABLES = {"TMPDIR": "/tmp/.", "LD_PRELOAD": "libm.so.6", "RES_OPTIONS": "ndots:2 rotate"}

# With the examples, these take every branch of the templates.
VARIANTS = {
    **{path.stem: yaml.safe_load(path.read_text()) for path in EXAMPLES},
    "cpu": {"gpu": {"allocation": "none"}, "replicas": 3, "networkPolicy": {"enabled": False}},
    "mps": {"gpu": {"mps": True}},
    "mps-two-users": {"gpu": {"mps": True, "mpsMultiUser": True}},
    "own-secret": {"nodes": 2},
    "tls-ipv6": {"nodes": 4, "ipv6": True, "peers": {"tlsSecretName": "certificates"}},
    "tls": {"nodes": 2, "peers": {"tlsSecretName": "certificates"}},
    "daemonset-tls": {
        **DAEMONSET,
        "peers": {"enabled": True, "tlsSecretName": "certificates", "tlsName": "expertd.example"},
    },
    "root-server": {"server": {"user": 0}},
    "daemonset-peers": {
        **DAEMONSET,
        "daemon": {
            **DAEMONSET["daemon"],
            "mixUsers": True,
            "env": [{"name": name, "value": value} for name, value in FRAGILE_VARIABLES.items()],
        },
        "gpu": {"allocation": "devicePlugin"},
        "peers": {"enabled": True},
        "rdma": {"resources": {"vpc.amazonaws.com/efa": 4}},
    },
    "monitored": {
        "metrics": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": "b"}},
        "networkPolicy": {"metricsFrom": SCRAPER, "serverFrom": SCRAPER},
    },
    "customised": {
        "daemon": {
            "user": 1000680001,
            "extraArgs": ["--park-after", "1ms"],
            "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
            "resources": {"limits": {"memory": "64Gi"}},
        },
        "server": {
            "env": [{"name": "HF_HOME", "value": "/models"}],
            "resources": {"limits": {"memory": "1Ti"}},
            "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        },
        "pod": {
            "annotations": {"note": "a: b"},
            "imagePullSecrets": [{"name": "registry"}],
            "affinity": {
                "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}
            },
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        },
    },
}


def template(values):
    command = ["helm", "template", "moe", CHART, "--kube-version=1.34.0", "--values=-"]
    return subprocess.run(
        command, input=yaml.dump(values), capture_output=True, text=True, check=False
    )


@functools.cache
def render(variant):
    result = template(VARIANTS[variant])
    assert result.returncode == 0, result.stderr
    return result.stdout


def objects(text):
    return [item for item in yaml.safe_load_all(text) if item]


def pod_of(text):
    """The one pod template among the objects."""
    (pod,) = (
        item["spec"]["template"]
        for item in objects(text)
        if item["kind"] in ("Job", "Deployment", "StatefulSet", "DaemonSet")
    )
    return pod


def containers(pod):
    spec = pod["spec"]
    return {each["name"]: each for each in spec.get("initContainers", []) + spec["containers"]}
