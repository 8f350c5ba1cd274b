//! Who was refused, steered or freed.

use std::fs;

use breaker_tests::*;
use serde_json::json;

use crate::A;

#[test]
fn a_refused_job_is_named_by_its_user_and_unit_after_it_has_ended() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], "", ""));
    agent.cli(&["force", "open", "web"]);
    let job = lab.guarded.join("build-7.service/step");
    fs::create_dir_all(&job).unwrap();
    let mut curl = Lab::command_in(&job, "setpriv");
    assert_eq!(run(curl.args(["--reuid=65534", "curl", "-s", A])).0, 7);
    until("its cgroup has been looked up", || {
        agent.status()["callers"][0]["unit"] == "build-7.service"
    });
    fs::remove_dir(&job).unwrap();

    let caller = agent.explain(A)["callers"][0].take();
    assert!(caller["cgroup"].as_str().unwrap().ends_with("/build-7.service/step"), "{caller}");
    assert_eq!((&caller["refused"], &caller["layer"]), (&json!(1), &json!("connect")));
    assert_eq!(
        caller["user"],
        nix::unistd::User::from_uid(65534.into())
            .ok()
            .flatten()
            .map_or("65534".into(), |it| it.name)
    );
    assert_contains!(agent.cli(&["status", "web"]), "build-7.service");
}

#[test]
fn a_script_that_runs_a_program_in_a_loop_takes_one_row() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], "", ""));
    agent.cli(&["force", "open", "web"]);
    let script = format!("for i in $(seq 60); do curl -s {A}; done");
    assert_eq!(run(Lab::command_in(&lab.guarded, "sh").args(["-c", &script])).0, 7);
    for mut page in [agent.status(), agent.explain(A)] {
        let rows = page["callers"].take();
        assert_eq!(
            json!([rows[0]["processes"], rows[0]["refused"], rows[1]]),
            json!([60, 60, null])
        );
    }
    assert_contains!(agent.cli(&["status", "web"]), " +59 ");
}

#[test]
fn a_client_that_the_proxy_rejects_is_named_by_its_address() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::proxied(&["http://192.0.2.10"], "", ""));
    agent.cli(&["force", "open", "web"]);
    assert_eq!(crate::statuses(&["/", "/"]), [503; 2]);
    let it = agent.explain("web")["callers"][0].take();
    assert_eq!(json!([it["layer"], it["source"], it["refused"]]), json!(["proxy", "127.0.0.1", 2]));
}
