//! `exec --mirror`, and ports that the kernel chooses.

use breaker_tests::*;

use crate::{A, B, reports};

fn with_mirror(lab: &Lab, mirror: &str, script: &str) -> (i32, String, String) {
    let flags = ["exec", "--report", "out.json", "--mirror", mirror, "sh", "-ec", script];
    run(lab.launch(Launch::Root).args(flags))
}

#[test]
fn only_the_first_request_waits_for_a_dead_mirror_and_it_is_used_again_when_it_is_back() {
    let lab = Lab::new();
    let _servers = [A, B].map(Server::start);
    lab.black_hole(A);
    let script = "for i in $(seq 12); do curl -s $GOPROXY/x; echo; done
        nft flush ruleset; for i in $(seq 100); do curl -s $GOPROXY/x | grep 0.2.10 && exit; sleep 0.1; done";
    let (code, output, errors) = with_mirror(&lab, &format!("go=http://{A},http://{B}"), script);
    assert_eq!((code, output), (0, format!("{B}\n").repeat(12) + A + "\n"));
    let failed = &reports::read(&lab, "out.json")["upstreams"][0];
    assert_eq!((&failed["name"], &failed["failures"]), (&"go".into(), &1.into()));
    assert_contains!(errors, "requests to a fallback; called by curl");
}

#[test]
fn a_job_gets_the_variables_and_its_other_connections_are_still_guarded() {
    let lab = Lab::new();
    let server = Server::start(A);
    lab.black_hole(B);
    let script = format!(
        "curl -su me:mine $PIP_INDEX_URL/demo/ >/dev/null; echo ${{PIP_INDEX_URL##*[0-9]}}; test $BREAKER_PROXY_PIP = $PIP_INDEX_URL
         for i in 1 2 3 4 5 6; do curl -sm 0.7 {B} || echo $?; sleep 0.1; done | tail -1"
    );
    let (_, output, errors) =
        with_mirror(&lab, &format!(" PIP = http://me:secret@{A}/py/simple/ "), &script);
    assert_eq!(output, "/py/simple\n7\n", "{errors}");
    let seen = server.last();
    assert_eq!((seen.target.as_str(), seen.header("x-forwarded-host")), ("/py/simple/demo/", ""));
    assert!(!errors.contains("secret"));
}

#[test]
fn a_lockfile_that_took_our_port_names_the_first_mirror_afterwards() {
    let lab = Lab::new();
    let script = "mkdir app; echo --index-url $PIP_INDEX_URL > requirements-dev.txt
        echo ${PIP_INDEX_URL%/*}/files/a.whl > app/pylock.toml; echo $PIP_INDEX_URL > notes";
    with_mirror(&lab, "pip=https://me:secret@a.example.com/py/simple", script);
    let read = |name| std::fs::read_to_string(lab.path(name)).unwrap();
    assert_eq!(read("requirements-dev.txt"), "--index-url https://a.example.com/py/simple\n");
    assert_eq!(read("app/pylock.toml"), "https://a.example.com/py/files/a.whl\n");
    assert_contains!(read("notes"), "127.0.0.1");
}

#[test]
fn a_wrong_mirror_is_named_without_its_password_and_the_job_does_not_run() {
    let lab = Lab::new();
    for (mirror, complaint) in [
        ("http://me:secret@a.example.com", "the tool is missing"),
        ("cargo=http://me:secret@a.example.com", "cargo has no variable"),
        ("maven=http://me:secret@a.example.com", "the tool is pip"),
        ("npm=ftp://me:secret@a.example.com", "only http and https"),
        ("npm=", "there is no URL"),
    ] {
        let (code, output, errors) = with_mirror(&lab, mirror, "echo ran");
        assert_eq!((code, output.as_str(), errors.contains("secret")), (2, "", false));
        assert_contains!(errors, complaint);
    }
}

#[test]
fn upstreams_on_port_0_each_get_a_port_and_keep_it_through_a_reload() {
    let lab = Lab::new();
    let _servers = [A, B].map(Server::start);
    let upstream = |name, at| {
        format!("[upstreams.{name}]\nlisten = '127.0.0.1:0'\nendpoints = ['http://{at}']\n")
    };
    let config = upstream("a", A) + &upstream("b-2", B);
    let agent = lab.agent(&config);
    let ports = || {
        [0, 1]
            .map(|index| agent.status()["upstreams"][index]["listen"].as_str().unwrap().to_owned())
    };
    let before = ports();
    agent.reload(&format!("{config}retries = 2"));
    assert_eq!(
        (ports(), before.clone().map(|port| get(&port, "/").text())),
        (before, [A, B].map(String::from))
    );
    let job = ["sh", "-c", "curl -s $BREAKER_PROXY_A $BREAKER_PROXY_B_2"];
    assert_eq!(succeed(lab.exec(Some(&config)).args(job)), format!("{A}{B}"));
}
