"""What the chart promises, read from what it renders."""

import re
import subprocess

import pytest
import yaml
from chart import (
    CHART,
    DAEMONSET,
    EXAMPLES,
    MANIFESTS,
    ROOT,
    VARIANTS,
    containers,
    objects,
    pod_of,
    render,
    template,
)


def test_helm_finds_no_fault():
    subprocess.run(["helm", "lint", "--strict", "--kube-version=1.34.0", CHART], check=True)


def test_versions_are_the_projects():
    version = re.search(r"expertd VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    text = "".join(path.read_text() for path in (ROOT / "deploy").rglob("*.yaml"))
    assert set(re.findall(r"expertd:([\d.]+)-", text)) == {version}


def test_plain_manifests_are_current(tmp_path):
    subprocess.run([ROOT / "scripts/manifests", tmp_path], check=True)
    for example in EXAMPLES:
        committed = (ROOT / "deploy/kubernetes" / example.name).read_text()
        fresh = (tmp_path / example.name).read_text()
        assert objects(committed) == objects(fresh), "run scripts/manifests"


@pytest.mark.parametrize("variant", VARIANTS)
def test_only_the_daemon_gets_the_nic_and_nothing_gets_the_host(variant):
    text = render(variant)
    assert not re.search("privileged|hostPID|hostIPC|hostNetwork|shareProcessNamespace", text)
    nics = VARIANTS[variant].get("rdma", {}).get("resources", {})
    granted = {
        "expertd": ["IPC_LOCK"] if nics else [],
        "own-socket-folder": ["CHOWN"],
        "server": [],
    }
    for name, container in containers(pod_of(text)).items():
        capabilities = container["securityContext"]["capabilities"]
        assert (capabilities["drop"], capabilities.get("add", [])) == (["ALL"], granted[name])
        limits = container.get("resources", {}).get("limits", {})
        assert {key: limits[key] for key in nics if key in limits} == (
            nics if name == "expertd" else {}
        )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_claim_names_the_template_and_serves_both_containers(variant):
    """The API server does not check the name."""
    text = render(variant)
    pod = pod_of(text)
    claims = pod["spec"].get("resourceClaims", [])
    templates = [item for item in objects(text) if item["kind"] == "ResourceClaimTemplate"]
    assert [claim["resourceClaimTemplateName"] for claim in claims] == [
        item["metadata"]["name"] for item in templates
    ]
    for name, container in containers(pod).items():
        if name != "own-socket-folder":
            assert container["resources"].get("claims", []) == [{"name": c["name"]} for c in claims]
    assert ("strategy: MPS" in text) == variant.startswith("mps")


def gpus_of_a_pod(text):
    """None for a pod that has all of its host's."""
    for item in objects(text):
        if item["kind"] == "ResourceClaimTemplate":
            (request,) = (each["exactly"] for each in item["spec"]["spec"]["devices"]["requests"])
            return None if request.get("allocationMode") == "All" else request.get("count", 1)
    return containers(pod_of(text))["server"]["resources"]["limits"]["nvidia.com/gpu"]


def test_an_example_with_one_gpu_for_a_pod_has_several_ranks_in_the_daemon_placement():
    """Such a pod cannot map its peers' windows, which a group of one rank would not show."""
    texts = [text for path in MANIFESTS if gpus_of_a_pod(text := path.read_text()) == 1]
    assert texts
    for text in texts:
        (job,) = (item["spec"] for item in objects(text) if item["kind"] == "Job")
        (worker,) = containers(pod_of(text)).values()
        environment = {entry["name"]: entry["value"] for entry in worker["env"]}
        assert int(environment["RANKS"]) == job["completions"] == job["parallelism"] > 1
        assert environment["EXPERTD_PLACEMENT"] == "daemon"


def mps_parameters_and_users(text):
    (claim,) = (item for item in objects(text) if item["kind"] == "ResourceClaimTemplate")
    (config,) = claim["spec"]["spec"]["devices"]["config"]
    users = {each["securityContext"]["runAsUser"] for each in containers(pod_of(text)).values()}
    return config["opaque"]["parameters"], users


@pytest.mark.parametrize(
    ("values", "user"),
    [
        ({}, 65532),
        ({"daemon": {"user": 1000680001}}, 1000680001),
        ({"daemon": {"user": 1000}, "server": {"user": 1000}}, 1000),
    ],
)
def test_mps_has_one_user_and_only_keys_that_the_released_dra_driver_knows(values, user):
    """To the API server the parameters are opaque, but the driver decodes them strictly. These
    keys are in api/nvidia.com/resource/v1beta1 of its release v0.4.1, and multiUser is not."""
    text = template({**VARIANTS["mps"], **values}).stdout
    assert mps_parameters_and_users(text) == (
        {
            "apiVersion": "resource.nvidia.com/v1beta1",
            "kind": "GpuConfig",
            "sharing": {"strategy": "MPS"},
        },
        {user},
    )
    assert f"--allow-uid={user}\n" in text


def test_mps_serves_two_users_on_request():
    parameters, users = mps_parameters_and_users(render("mps-two-users"))
    assert parameters["sharing"] == {"strategy": "MPS", "mpsConfig": {"multiUser": True}}
    assert users == {65532, 1000}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"gpus": 4}, "gpus"),
        ({"gpu": {"cuont": 4}}, "cuont"),
        ({"gpu": {"count": 0}}, "count"),
        ({"mode": "job"}, "mode"),
        ({"daemon": {"user": 0}}, "user"),
        ({"gpu": {"mps": True, "allocation": "devicePlugin"}}, "gpu.mps needs"),
        ({"gpu": {"mpsMultiUser": True}}, "needs gpu.mps"),
        ({"gpu": {"mps": True}, "server": {"user": 1000}}, "one user at a time"),
        ({"gpu": {"mps": True}, "server": {"user": 0}}, "one user at a time"),
        ({"mode": "daemonset"}, "needs daemon.allowUsers"),
        ({**DAEMONSET, "nodes": 2}, "nodes is for mode=sidecar"),
        ({"nodes": 2, "replicas": 2}, "replicas must be 1"),
        ({"peers": {"secretName": "a", "tlsSecretName": "b"}}, "not both"),
        ({"nodes": 2, "peers": {"tlsName": "a"}}, "needs peers.tlsSecretName"),
        ({**DAEMONSET, "peers": {"enabled": True, "tlsSecretName": "a"}}, "set peers.tlsName"),
        ({"metrics": {"podMonitor": True}, "networkPolicy": {"metricsFrom": []}}, "shut out"),
    ],
)
def test_bad_values_are_refused(values, complaint):
    result = template(values)
    assert result.returncode != 0
    assert complaint in result.stderr
