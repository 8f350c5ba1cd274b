//! The work on which a release's profile is taken, for profile-guided optimisation.
//!
//! The compiler makes small whatever does not run here, and not fast, so this is a mix of all that
//! the agent does often. Its sizes and headers differ from the benchmark's, which would otherwise
//! measure only how well the build has learnt it.

use breaker_tests::{Agent, Lab, get, succeed};
use nix::sys::signal::Signal;

use super::{
    load::{Load, Requests},
    origins,
    peers::{self, Ports, Route},
    scale,
};

const PORTS: Ports = Ports(4000);
const PACKAGE_MANAGER: Requests = Requests {
    connections: 24,
    seconds: 1,
    headers: &[
        "User-Agent: pip/25.0",
        "Accept: */*",
        "Accept-Encoding: gzip",
        "Connection: keep-alive",
    ],
    upload: 0,
    file: Some(3_000),
};
const API: Requests = Requests {
    headers: &["Authorization: Bearer example", "Accept: application/json", "X-Request-Id: 1"],
    file: Some(200),
    ..PACKAGE_MANAGER
};
const SCRIPT: Requests = Requests { headers: &["Accept: */*", "Connection: close"], ..API };
const UPLOAD: Requests = Requests { upload: 700, file: None, ..API };
const ARCHIVE: Requests = Requests { file: Some(300_000), ..PACKAGE_MANAGER };

/// The agent is an instrumented build, which writes its counts as it exits.
pub fn train() {
    let lab = Lab::new();
    let _origins = (origins::http(&lab), origins::grpc(&lab));
    let mut agent = peers::agent(&lab, PORTS, 1, "");
    let mut loads = vec![Load::Calls(100), Load::Calls(3_000)];
    for route in [Route::Plain, Route::Tls] {
        let mix = [PACKAGE_MANAGER, API, SCRIPT, UPLOAD, ARCHIVE];
        loads.extend(mix.map(|requests| Load::Requests(route, requests)));
    }
    loads.extend([API, SCRIPT].map(|requests| Load::Requests(Route::Dead, requests)));
    for load in loads {
        load.run(&lab, &agent.process, PORTS);
    }
    for count in [3_000, 3_002, 3_004] {
        agent.reload(&peers::agent_config(&lab, PORTS, &scale::endpoints(count)));
        for page in ["/metrics", "/api/status"] {
            assert_eq!(get(Agent::ADMIN, page).status, 200);
        }
    }
    agent.process.signal(Signal::SIGTERM);
    assert!(agent.process.wait().success());
    succeed(lab.exec(None).arg("true"));
}
