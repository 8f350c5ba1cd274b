//! What the chart renders, and what it refuses to.

use std::process::Command;

use breaker_tests::{assert_contains, repository, run, variable};

fn helm(verb: &str, settings: &[&str]) -> (i32, String) {
    let mut command = Command::new(variable("K8S_BIN") + "/helm");
    command.args(verb.split(' ')).arg(repository("deploy/helm/breaker-agent"));
    let (code, output, errors) =
        run(command.args(settings.iter().flat_map(|setting| ["--set", setting])));
    (code, output + &errors)
}

#[test]
fn the_operators_resources_are_there_only_if_asked_for() {
    let settings =
        ["podMonitor.enabled=true", "alertRules.enabled=true", "alertRules.labels.release=metrics"];
    let (code, report) = helm("lint --strict", &settings);
    assert_eq!(code, 0, "{report}");
    let (plain, monitored) = (helm("template", &[]).1, helm("template", &settings).1);
    for part in ["kind: PodMonitor", "- alert: BreakerCircuitOpen", "\n    release: metrics"] {
        assert_contains!(monitored, part);
        assert!(!plain.contains(part));
    }
}

#[test]
fn two_releases_share_no_name() {
    let (stable, canary) =
        (helm("template stable", &[]).1, helm("template canary", &["nodeSelector.canary=yes"]).1);
    let names: Vec<_> = stable.lines().filter(|line| line.starts_with("  name: ")).collect();
    assert!(names.len() >= 5 && names.iter().all(|name| !canary.contains(name)), "{names:?}");
    assert_contains!(canary, r#""canary":"yes""#);
}

#[test]
fn values_that_cannot_work_are_refused() {
    for (setting, complaint) in [
        ("enabled=true", "enabled"),
        ("env[0].name=BREAKER_ENABLED", "would beat the ConfigMap"),
        (
            "config.upstreams.a.endpoints[0]=http://a,config.upstreams.a.listen=127.0.0.1:1",
            "listen",
        ),
        (
            "config.upstreams.a.endpoints[0]=http://u:p@a,config.upstreams.a.listen=[::]:1",
            "would lend them to every pod",
        ),
        ("service.enabled=true", "needs an upstream with a proxy port"),
    ] {
        let (code, output) = helm("template", &[setting]);
        assert_ne!(code, 0, "{setting}");
        assert_contains!(output, complaint);
    }
}

#[test]
fn a_feature_that_is_off_takes_no_right() {
    let rights = [
        ("config.kubernetes.services=false", "resources: [services]"),
        ("config.kubernetes.services=false", "resources: [endpointslices]"),
        ("config.kubernetes.modes=false", "resources: [namespaces]"),
        ("config.kubernetes.events=false", "resources: [events]"),
        ("holds.enabled=false", "resources: [configmaps]"),
    ];
    for (setting, right) in rights {
        assert_contains!(helm("template", &[]).1, right);
        let (code, manifest) = helm("template", &[setting]);
        assert!(code == 0 && !manifest.contains(right), "{setting}: {manifest}");
    }
}

/// `helm upgrade --reuse-values` leaves out the defaults of values that are new.
#[test]
fn the_values_of_an_earlier_release_still_render_and_grant_nothing_new() {
    let (code, manifest) =
        helm("template", &["holds=null", "seLinuxOptions=null", "config.kubernetes=null"]);
    assert_eq!(code, 0, "{manifest}");
    assert_eq!(manifest.matches("resources: [").count(), 1, "{manifest}");
}
