use proptest::{
    prelude::*,
    test_runner::{Config as Cases, RngSeed},
};

use super::*;

const SAMPLE: &str = r#"[circuit_breaker]
enabled = true
liveness = "leaky"
reset_timeout = "500ms"
break_on = ["timeout", "http_429"]

[circuit_breaker.overrides."npm:https://a.example.com/npm"]
failure_threshold = 3

[upstreams.npm]
listen = "127.0.0.1:4000"
endpoints = ["https://a.example.com/npm"]
"#;

fn source(mode: Mode, variables: &[(&str, &str)]) -> Source {
    Source {
        path: Some("b.toml".into()),
        mode,
        environment: variables.iter().copied().collect(),
        ..Source::default()
    }
}

#[track_caller]
fn parse(text: &str) -> Config {
    source(Mode::Run, &[]).parse(text).unwrap()
}

#[track_caller]
fn error(text: &str) -> String {
    source(Mode::Run, &[]).parse(text).unwrap_err().0
}

fn thresholds_and_waits(config: &Config) -> Vec<(u32, u64)> {
    config
        .endpoints()
        .map(|endpoint| {
            (endpoint.policy.failure_threshold, endpoint.policy.reset_timeout.as_secs())
        })
        .collect()
}

#[test]
fn recheck_is_on_everywhere_unless_it_is_turned_off() {
    let rechecks = |mode, line: &str| {
        let text = format!("{line}\nupstreams.db.endpoints = ['db.example.com:1']");
        let config = source(mode, &[]).parse(&text).unwrap();
        (config.defaults.recheck, config.upstreams[0].endpoints[0].policy.recheck)
    };
    assert_eq!(rechecks(Mode::Run, ""), (true, true));
    assert_eq!(rechecks(Mode::Exec, ""), (true, true));
    assert_eq!(rechecks(Mode::Exec, "circuit_breaker.recheck = false"), (false, false));
    assert_eq!(rechecks(Mode::Run, "circuit_breaker.overrides.db.recheck = false"), (true, false));
}

#[test]
fn a_duration_may_have_several_terms_and_no_sum_of_them_panics() {
    let seconds = |text| Seconds::<0>::from_text(text).ok().map(|seconds| seconds.0.as_secs_f64());
    assert_eq!(["1h 1m1.5s", "2 min 500 ms"].map(seconds), [Some(3661.5), Some(120.5)]);
    for text in ["18446744073709551615s 1000ms", "18446744073709551615.5s 0.5s", "2y", "1m 5", "m"]
    {
        assert_eq!(seconds(text), None, "{text}");
    }
}

#[test]
fn a_leaky_capacity_alone_is_said_to_change_nothing() {
    let text = "circuit_breaker = { liveness = 'leaky', leaky.capacity = 99 }\nupstreams.db.endpoints = ['db.example.com:1']";
    assert!(parse(text).warnings[0].contains("only limits leaky.threshold"));
}

#[test]
fn for_each_key_the_most_exact_override_wins() {
    let config = parse(
        r#"
        circuit_breaker.failure_threshold = 2
        circuit_breaker.overrides.pypi = { failure_threshold = 4, check_after = 77 }
        circuit_breaker.overrides."pypi:https://user:pw@b.example.com:443/" = { failure_threshold = 9 }
        upstreams.pypi.endpoints = ["https://a.example.com", "https://b.example.com"]
        upstreams.pypix.endpoints = ["https://b.example.com"]
        "#,
    );
    assert_eq!(thresholds_and_waits(&config), [(4, 77), (9, 77), (2, 30)]);
    assert!(
        config
            .endpoints()
            .all(|endpoint| endpoint.policy.max_reset_timeout == endpoint.policy.reset_timeout)
    );
}

#[test]
fn the_environment_beats_the_table_and_not_an_override() {
    let variables = [
        ("BREAKER_THRESHOLD", " 7 "),
        ("NORA_CB_THRESHOLD", "8"),
        ("NORA_CB_RESET_TIMEOUT", "1m"),
        ("BREAKER_ENABLED", ""),
    ];
    let text = "circuit_breaker = { enabled = true, failure_threshold = 2, overrides = { 'a:x.example.com:1' = {}, 'b:x.example.com:1'.failure_threshold = 3 } }";
    let config = source(Mode::Run, &variables).parse(text).unwrap();
    assert_eq!(
        (thresholds_and_waits(&config), config.is_enabled()),
        (vec![(7, 60), (3, 60)], true)
    );
    let refused = source(Mode::Run, &[("NORA_CB_ENABLED", "maybe")]).parse("").unwrap_err().0;
    assert!(
        refused.starts_with("environment variable NORA_CB_ENABLED: \"maybe\" is not valid"),
        "{refused}"
    );
}

#[test]
fn exec_has_defaults_for_short_jobs() {
    let exec = |text| source(Mode::Exec, &[]).parse(text).unwrap();
    let Config { defaults, kernel, admin, .. } = exec("");
    let waits = (
        defaults.reset_timeout.as_secs(),
        defaults.max_reset_timeout.as_secs(),
        defaults.max_retry_after,
    );
    assert_eq!(waits, (3, 30, Some(Duration::from_secs(1))));
    assert!(
        defaults.enabled && kernel.discover && admin.listen.is_none() && admin.socket.is_none()
    );
    let listed = exec(SAMPLE);
    assert!(
        !listed.kernel.discover && listed.defaults.max_reset_timeout == Duration::from_millis(500)
    );
}

#[test]
fn a_file_as_people_save_or_type_it_reads_the_same() {
    let variants = [
        SAMPLE.replace('\n', "\r\n"),
        format!("\u{feff}{SAMPLE}"),
        SAMPLE.replace('\n', " \t\n  "),
        SAMPLE
            .replace("leaky", " Leaky ")
            .replace("500ms", "500 MS")
            .replace("http_429", "HTTP_429")
            .replace("true", "\"Yes\""),
        SAMPLE
            .replace("enabled", "Enabled")
            .replace("[upstreams", "[Upstreams")
            .replace("= 3", "= \"3\""),
        SAMPLE
            .replace("npm:https://a.", "NPM: HTTPS://A.")
            .replace("[\"https://a.example.com/npm", "[\" https://a.example.com/npm/ "),
    ];
    for variant in variants {
        assert_eq!(parse(&variant), parse(SAMPLE), "{variant}");
    }
}

#[test]
fn an_error_names_the_file_the_line_the_key_and_the_way_out() {
    let cases = [
        (
            "= 3",
            "= 0",
            r#"b.toml:8: circuit_breaker.overrides."npm:https://a.example.com/npm".failure_threshold: "0" is not valid here; use a whole number from 1"#,
        ),
        (
            "\"500ms\"",
            "-1",
            r#"b.toml:4: circuit_breaker.reset_timeout: "-1" is not valid here; use seconds"#,
        ),
        ("\"500ms\"", "nan", "b.toml:4: circuit_breaker.reset_timeout:"),
        (
            "leaky",
            "leak",
            "b.toml:3: circuit_breaker.liveness: \"leak\" is not valid here; use one of naive, leaky, rate, ignore",
        ),
        (
            "enabled",
            "enable",
            "b.toml:2: circuit_breaker.enable: unknown key; did you mean enabled?",
        ),
        (
            "[circuit_breaker]",
            "[circuit-breaker]",
            "b.toml:1: circuit-breaker: unknown table; did you mean [circuit_breaker]?",
        ),
        ("[circuit_breaker]", "", "this key is outside any table"),
        (
            "[\"https://a.example.com/npm\"]",
            "[\"a.example.com\"]",
            "b.toml:12: upstreams.npm.endpoints: \"a.example.com\": it needs a scheme or a port",
        ),
        ("[\"https://a.example.com/npm\"]", "[\"a.example.com:80\"]", "the proxy speaks only HTTP"),
        ("[\"https://a.example.com/npm\"]", "[\"http://localhost:4000\"]", "own proxy port"),
        (
            "[\"https://a.example.com/npm\"]",
            "[\"https://${HOST}\"]",
            "the environment variable HOST is not set",
        ),
        (
            "[\"https://a.example.com/npm\"]",
            "[\"https://b.example.com\"]",
            "b.toml:7: circuit_breaker.overrides.\"npm:https://a.example.com/npm\": the upstream has no endpoint",
        ),
        (
            "[upstreams.npm]",
            "[upstreams.b]\nlisten = '0.0.0.0:4000'\nendpoints = ['http://b']\n[upstreams.npm]",
            "b.toml:14: upstreams.npm.listen: port 4000 is taken by upstream b",
        ),
        (
            "enabled = true",
            "leaky = { capacity = 4, threshold = 5 }",
            "b.toml:2: circuit_breaker.leaky.threshold: a bucket of capacity 4 never reaches",
        ),
        ("[circuit_breaker]", "```toml\n[circuit_breaker]", "a Markdown code fence"),
        ("enabled = true", "enabled = true\nENABLED = false", "set twice"),
        ("\"leaky\"", "“leaky”", "retype it with plain quotes"),
    ];
    for (from, to, wanted) in cases {
        let message = error(&SAMPLE.replace(from, to));
        assert!(message.contains(wanted), "{wanted:?} is not in {message:?}");
    }
}

#[test]
fn an_error_never_shows_credentials() {
    let texts = [
        "upstreams.a.endpoints = 'https://user:hunter2@a.example.com'",
        "upstreams.a.endpoints = ['ftp://user:hunter2@a.example.com']",
        "upstreams.a.endpoints = ['https://user:12/hunter2@a.example.com']",
        "upstreams.a.endpoints = ['https://a.example.com/?token=hunter2']",
        "upstreams.a.endpoints = [https://user:hunter2@a.example.com]",
        "upstreams.a = { endpoints = ['http://a'], probe.headers = 'Authorization: hunter2' }",
        "circuit_breaker.overrides.'a:https://user:hunter2@a.example.com'.timeout = 0",
        "circuit_breaker.'a:https://user:hunter2@a.example.com'.timeout = 1",
    ];
    for text in texts {
        assert!(!error(text).contains("hunter2"), "{}", error(text));
    }
}

#[test]
fn what_cannot_have_its_effect_draws_a_warning() {
    assert_eq!(parse(SAMPLE).warnings, [""; 0]);
    let cases = [
        ("[storage]\nmode = 'local'", "b.toml:1: storage: this table is not one of ours"),
        (
            "circuit_breaker.overrides.nmp = {}\nupstreams.nmpx.endpoints = ['a:1']",
            "has no effect; did you mean nmpx?",
        ),
        (
            "circuit_breaker.break_on = ['http_5xx']\nupstreams.a.endpoints = ['http://a']",
            "neither a proxy port nor an HTTP probe",
        ),
        ("upstreams.a = { endpoints = ['a:1'], fallback = ['b:1'] }", "act only in the proxy"),
        (
            "circuit_breaker.rate.window = 5\nupstreams.a.endpoints = ['a:1']",
            "need liveness = \"rate\"",
        ),
        ("kernel.cgroup = 'off'\nupstreams.a.endpoints = ['a:1']", "nothing can open its circuits"),
        ("upstreams.a.endpoints = ['10.0.0.2:53']", "never refuses 10.0.0.2:53"),
    ];
    for (text, wanted) in cases {
        let warnings = parse(text).warnings;
        assert!(warnings.len() == 1 && warnings[0].contains(wanted), "{warnings:?}");
    }
}

#[test]
fn never_refuse_takes_addresses_and_networks_with_or_without_a_port() {
    let never = parse("kernel.never_refuse = ['10.1.0.0/16', '10.2.0.0/16:443', '10.3.0.1:80', 'fd01::/16', '[fd02::/16]:443', '[fd03::1]:80', '[fd04::1]']").kernel.never_refuse;
    let covered = |address: &str| never.covers(address.parse().unwrap());
    assert!(
        [
            "10.1.9.9:1",
            "10.2.9.9:443",
            "10.3.0.1:80",
            "[fd01::9]:1",
            "[fd02::9]:443",
            "[fd03::1]:80",
            "[fd04::1]:9"
        ]
        .into_iter()
        .all(covered)
    );
    assert!(
        !["10.2.9.9:80", "10.3.0.2:80", "[fd02::9]:80", "[fd03::1]:81"].into_iter().any(covered)
    );
}

#[test]
fn what_is_too_big_or_too_deep_is_refused() {
    let endpoints: Vec<_> = (1..=16_385).map(|port| format!("a:{port}")).collect();
    assert!(
        error(&format!("upstreams.a.endpoints = {endpoints:?}"))
            .contains("at most 16384 endpoints")
    );
    for deep in [format!("a.b = {}", "[".repeat(100_000)), format!("[{}a]", "a.".repeat(100_000))] {
        assert!(error(&deep).contains("recursion"), "{}", error(&deep));
    }
    let endless = Source { path: Some("/dev/zero".into()), ..Source::default() };
    assert!(endless.load().unwrap_err().0.contains("at most 8 MiB"));
}

proptest! {
    #![proptest_config(Cases { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Cases::default() })]

    #[test]
    fn a_damaged_file_is_read_or_refused_with_its_place(place in 0..SAMPLE.len(), cut in 0..4_usize, text in "\\PC{0,3}") {
        let damaged = format!("{}{text}{}", &SAMPLE[..place], &SAMPLE[SAMPLE.len().min(place + cut)..]);
        if let Err(ConfigError(message)) = source(Mode::Run, &[]).parse(&damaged) {
            prop_assert!(message.starts_with("b.toml:"), "{}", message);
        }
    }
}

#[test]
fn steering_between_endpoints_that_cannot_stand_in_for_each_other_is_warned_about() {
    let warnings = |first: &str, second: &str| {
        let table = format!("endpoints = ['{first}']\nfallback = ['{second}']\nsteer = true");
        parse(&format!("[upstreams.a]\n{table}")).warnings.concat()
    };
    assert_eq!(warnings("a.example.com:5432", "b.example.com:5432"), "");
    assert!(warnings("https://a.example.com", "https://b.example.com").contains("certificate"));
    assert!(warnings("https://a.example.com", "http://b.example.com").contains("only one of them"));
    assert!(warnings("http://a.example.com/x", "http://b.example.com").contains("the same path"));
}

#[test]
fn stall_timeout_is_on_only_for_a_job_and_can_be_turned_off() {
    let limit = |mode, text| source(mode, &[]).parse(text).unwrap().defaults.stall_timeout;
    assert_eq!(
        [limit(Mode::Run, ""), limit(Mode::Exec, "")],
        [None, Some(Duration::from_secs(20))]
    );
    assert_eq!(limit(Mode::Exec, "[circuit_breaker]\nstall_timeout = ' Off '"), None);
    assert!(error("[circuit_breaker]\nstall_timeout = 0.2").contains("stall_timeout"));
}

#[test]
fn with_hooks_and_no_listed_upstream_addresses_are_discovered() {
    let nora = "[npm]\nproxy = 'https://npm.example.com'\n[circuit_breaker]\nenabled = true\n";
    let discovers = |more: &str| parse(&format!("{nora}{more}")).kernel.discover;
    assert!(discovers("") && discovers("[kernel]\ncgroup = 'host'"));
    assert!(!discovers("[kernel]\ncgroup = 'off'") && !discovers("[kernel]\ndiscover = false"));
    assert!(!discovers("[circuit_breaker.overrides.'npm:https://npm.example.com']"));
}

#[test]
fn a_yaml_file_is_pointed_to_the_page_on_harp() {
    let harp = "proxy:\n  endpoints:\n    - name: api\n      port: 4000\n";
    for text in [harp.into(), format!("---\n{harp}"), format!("\u{feff}# HARP\r\n\r\n{harp}")] {
        assert!(error(&text).contains("docs/migrating.md#harp"), "{}", error(&text));
    }
    let named = Source { path: Some("harp.YML".into()), ..Source::default() };
    assert!(named.parse("- a").unwrap_err().0.starts_with("harp.YML:1: this looks like YAML"));
    assert!(error("[circuit_breaker]\nenabled: true").contains("not valid TOML"));
}

#[test]
fn a_key_named_http2_is_pointed_to_protocol() {
    let message = error(&format!("{SAMPLE}http2 = true"));
    assert!(message.starts_with("b.toml:13: upstreams.npm.http2:"), "{message}");
    assert!(message.ends_with("write protocol = \"http2\""), "{message}");
}

#[test]
fn an_exemption_with_a_wildcard_turns_on_the_names_that_it_needs() {
    let config = parse("kernel.never_refuse = ['*.example.com']");
    assert!(config.kernel.names && config.warnings.is_empty());
    assert!(!parse("kernel.never_refuse = ['db.example.com']").kernel.names);
}

#[test]
fn a_company_proxy_that_cannot_be_used_is_not_bypassed() {
    let with = |no_proxy, text: &str| {
        let variables =
            [("HTTPS_PROXY", "socks5://u:hunter2@proxy.example.com:1080"), ("NO_PROXY", no_proxy)];
        source(Mode::Run, &variables).parse(text).map_err(|error| error.0)
    };
    for text in [SAMPLE, "admin.webhook = 'https://a.example.com/hook'"] {
        let message = with("", text).unwrap_err();
        assert!(message.contains("NO_PROXY") && !message.contains("hunter2"), "{message}");
        assert!(with("a.example.com", text).is_ok());
    }
    assert!(with("", "upstreams.direct.endpoints = ['https://a.example.com']").is_ok());
}

#[test]
fn every_key_is_read_layered_shown_and_traced_to_its_origin() {
    for key in keys::KEYS {
        let (written, shown) = match key.name {
            "enabled" => ("true", "true"),
            "recheck" => ("false", "false"),
            "liveness" => ("'ignore'", "\"ignore\""),
            "refuse" => ("'never'", "\"never\""),
            "break_on" => ("['timeout']", "[\"timeout\"]"),
            _ => ("47", "47"),
        };
        let rule = key.name.split_once('.').map(|(rule, _)| format!("liveness = '{rule}'"));
        let config = parse(&format!(
            "[circuit_breaker]\n{}\noverrides.'db:db.example.com:1'.{} = {written}",
            rule.unwrap_or_default(),
            key.name
        ));
        let Endpoint { policy, origins, .. } = &config.upstreams[0].endpoints[0];
        let (_, value, origin) =
            origins.explain(policy).into_iter().find(|(name, ..)| *name == key.name).unwrap();
        assert_eq!(
            (value.to_string().trim_end_matches(".0"), origin),
            (shown, origins::Origin::Endpoint)
        );
        assert_eq!(
            policy_json(policy).pointer(&format!("/{}", key.name.replace('.', "/"))),
            Some(&value)
        );

        let annotation = [(key.name, written.trim_matches('\''))];
        let (annotated, wrong) = config.layers.clone().annotated(annotation.into_iter());
        let expected =
            if key.reach == keys::Reach::Annotation { &**policy } else { &config.defaults };
        assert_eq!(&annotated.finish(), expected, "{}", key.name);
        assert_eq!(wrong.is_empty(), key.reach == keys::Reach::Annotation);
    }
}
