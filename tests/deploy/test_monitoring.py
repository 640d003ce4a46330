"""The alerts and the dashboard: valid, firing when they should, and about metrics that exist."""

import json
import re
import subprocess
import sys

import yaml
from chart import CHART, containers, objects, render
from pods import Pod
from waiting import eventually

ALERTS = CHART / "files/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]

# For each alert: a series, its values each minute when all is well, and when it is not.
SYMPTOMS = {
    "ExpertdDown": ('up{job="expertd"}', "1+0x20", "0+0x20"),
    "ExpertdGroupBroken": ("expertd_group_broken", "0+0x19 1", "1+0x20"),
    "ExpertdNodeUnreachable": ("expertd_group_unreachable_nodes", "0+0x20", "2+0x20"),
    "ExpertdRankMasked": ("expertd_rank_masked", "0+0x20", "1+0x20"),
    "ExpertdRankSlow": ("expertd_rank_slow", "0 0 1 " * 7, "1+0x20"),
    "ExpertdGroupIncomplete": ('expertd_group_ranks{state="missing"}', "0+0x15 3+0x4", "3+0x20"),
    "ExpertdOperationsFailing": ("expertd_operation_failures_total", "7+0x20", "0+0x18 1 1"),
    "ExpertdEngineRestarted": ("expertd_engine_restarts_total", "1+0x20", "0+0x10 1+0x9"),
    "ExpertdLinkErrors": ("expertd_link_errors_total", "1+0x20", "0+0x10 1+0x9"),
}


def promtool(folder, command, content):
    (folder / "input.yaml").write_text(yaml.dump(content))
    subprocess.run(["promtool", command, "rules", folder / "input.yaml"], check=True)


def test_each_alert_fires_on_its_symptom_only(tmp_path):
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
    assert SYMPTOMS.keys() == RULES.keys()
    tests = []
    for name, (series, well, unwell) in SYMPTOMS.items():
        for values, firing in (
            (well, []),
            (unwell, [{"labels": f'{{alertname="{name}"}}', "value": 1}]),
        ):
            query = 'count by (alertname) (ALERTS{alertstate="firing"})'
            tests.append(
                {
                    "interval": "1m",
                    "input_series": [{"series": series, "values": values.strip()}],
                    "promql_expr_test": [
                        {"expr": query, "eval_time": "20m", "exp_samples": firing}
                    ],
                }
            )
    promtool(tmp_path, "test", {"rule_files": [str(ALERTS)], "tests": tests})


def test_the_dashboards_queries_parse(tmp_path):
    rules = [
        {"record": f"query{i}", "expr": target["expr"].replace("$__rate_interval", "1m")}
        for i, target in enumerate(TARGETS)
    ]
    promtool(tmp_path, "check", {"groups": [{"name": "dashboard", "rules": rules}]})


def test_the_dashboard_counts_once_what_both_daemons_of_a_group_report(tmp_path):
    # For each series: its values at the two daemons, and the figure to show.
    step, flat = "0 0 0 1 1 1", "0+0x5"
    reports = {
        ("expertd_group_ranks", 'state="active"'): (("4+0x5", "4+0x5"), 4),
        ("expertd_masks_total", ""): ((step, step), 1),
        ("expertd_resets_total", ""): ((step, step), 1),
        ("expertd_timeouts_total", ""): ((step, step), 1),
        ("expertd_engine_restarts_total", ""): ((step, step), 2),
        ("expertd_replacements_total", ""): ((step, flat), 1),
        ("expertd_link_errors_total", ""): ((step, step), 2),
    }
    tests = []
    for (name, label), (values, figure) in reports.items():
        (query,) = (t["expr"] for t in TARGETS if name in t["expr"] and label in t["expr"])
        series = [
            {"series": f'{name}{{group="g",instance="{i}",{label}}}', "values": each}
            for i, each in enumerate(values)
        ]
        expected = {
            # Versions of Prometheus differ in how far they extrapolate an increase.
            "expr": f"floor({query.replace('$group', '.*')})",
            "eval_time": "5m",
            "exp_samples": [{"labels": "{}", "value": figure}],
        }
        tests.append({"interval": "1m", "input_series": series, "promql_expr_test": [expected]})
    promtool(tmp_path, "test", {"tests": tests})


def queries():
    """Each query, with the texts that show its labels."""
    yield from ((rule["expr"], str(rule["annotations"])) for rule in RULES.values())
    yield from ((target["expr"], target.get("legendFormat", "")) for target in TARGETS)
    yield from ((variable["query"], "") for variable in DASHBOARD["templating"]["list"])


def unmet(exposition):
    """The metrics, labels and label values that the queries name and the exposition lacks."""
    exported = {}
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", exposition, re.MULTILINE):
        pairs = re.findall(r'(\w+)="([^"]*)"', labels)
        exported.setdefault(name, set()).update(pairs, (key for key, _ in pairs))
    lacking = []
    for query, text in queries():
        needed = set(re.findall(r'(\w+)="([^"]*)"', query))
        needed.update(re.findall(r"(\w+)(?:=~|!=)", query))
        needed.update(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        needed.update(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", text))
        # Prometheus adds these.
        needed -= {"instance", "namespace"}
        for name in re.findall(r"expertd_\w+", query):
            if name not in exported:
                lacking.append(name)
            else:
                lacking += [(name, each) for each in needed - exported[name]]
    return lacking


def test_all_that_the_queries_name_is_exported(image, tmp_path):
    assert "expertd_link_bytes_total" in unmet("")
    (monitor,) = (item for item in objects(render("monitored")) if item["kind"] == "PodMonitor")
    text = render("own-secret")
    with Pod(text, image, tmp_path, 0) as leader, Pod(text, image, tmp_path, 1) as other:
        leader.connect(other, {"moe-0.moe-pods": leader.address})
        bench = """expertctl bench --ranks=2 --tokens=8 --hidden=256 --seconds=600
            --iterations=1000000 --nodes=$(NODES) --node=$(NODE_RANK) --rendezvous=$(LEADER):7400"""
        for pod in (leader, other):
            pod.start_daemon()
            pod.start("server", *bench.split())

        ports = {
            p["name"]: p["containerPort"] for p in containers(leader.template)["expertd"]["ports"]
        }
        port = ports[monitor["spec"]["podMetricsEndpoints"][0]["port"]]
        get = "import http.client as h, sys; c = h.HTTPConnection(sys.argv[1]); "
        get += "c.request('GET', '/metrics'); print(c.getresponse().read().decode())"

        def complete():
            command = [*other.in_network, sys.executable, "-c", get, f"{leader.address}:{port}"]
            lacking = unmet(subprocess.check_output(command, text=True))
            print(lacking)
            return not lacking

        eventually(complete, "every metric", seconds=60)
